"""Layers, read back by tarfile."""

import gzip
import hashlib
import tarfile

from hypothesis import given
from hypothesis import strategies as st

from enginekiln.steps.image.layer import Entry, LayerKind, LayerSet, whiteouts, write_layer_set

NAMES = st.text(st.characters(exclude_characters="/\0", codec="utf-8"), min_size=1, max_size=120)
PATHS = st.lists(st.sampled_from("abc"), max_size=3).map(lambda parts: "/".join([*parts, "x.py"]))


@given(st.dictionaries(NAMES, st.tuples(st.binary(max_size=1100), st.booleans()), min_size=1))
def test_a_layer_holds_its_files(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("part")
    entries = {f"top/{name}.x": Entry.file(*file) for name, file in files.items()}
    write_layer_set(folder, {LayerKind.BASE: entries})
    (layer,) = LayerSet.read(folder).layers
    packed = layer.path.read_bytes()
    assert hashlib.sha256(packed).hexdigest() == layer.path.name
    assert f"sha256:{hashlib.sha256(gzip.decompress(packed)).hexdigest()}" == layer.diff_id
    with tarfile.open(layer.path) as tar:
        top, *rest = tar.getmembers()
        found = {m.name[4:-2]: (tar.extractfile(m).read(), m.mode == 0o755) for m in rest}
    assert (top.name, top.isdir(), found) == ("top", True, files)


@given(st.sets(PATHS), st.sets(PATHS))
def test_whiteouts_hide_removed_files_and_leave_no_empty_folder(before, after):
    def with_folders(paths):
        return {
            path[:end]
            for path in paths
            for end in range(1, len(path) + 1)
            if f"{path}/"[end] == "/"
        }

    hidden = tuple(f"{name.replace('.wh.', '')}/" for name in whiteouts(before, after))
    left = {path for path in with_folders(before) if not f"{path}/".startswith(hidden)}
    assert left == with_folders(before) & with_folders(after)
