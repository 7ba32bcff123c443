"""Whatever is written as a patch or a series reads back as it was meant."""

from hypothesis import assume, given
from hypothesis import strategies as st

from enginekiln.base import transaction
from enginekiln.engines import ENGINES
from enginekiln.engines.source import File
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.differ import diff_files
from enginekiln.patches.patching import git_apply
from enginekiln.patches.series import patch_names
from enginekiln.patches.series_writer import new_name, rewrite, with_header

LINES = st.sampled_from(["a\n", "b\n", "\n", "- \n", "-- x\n", "++ y\n", "@@ z\n", "é\r\n", " \n"])
TEXTS = st.builds(
    lambda lines, end: "".join([*lines, end]).encode(),
    st.lists(LINES, max_size=9),
    st.sampled_from(["", "c"]),
)
PATHS = ["vllm/a.txt", "vllm/with space.txt", "vllm/é/b.txt"]
TREES = st.fixed_dictionaries(
    dict.fromkeys(PATHS, st.none() | st.builds(File, TEXTS, st.booleans()))
)
HEADERS = st.lists(
    st.sampled_from(["Why", "--- a/x", "+++ b/x", "diff --git a b", "@@ -1 +1 @@", ""])
).map("\n".join)


@given(TREES, TREES, HEADERS)
def test_a_written_patch_turns_one_tree_into_the_other(before, after, header):
    assume(before != after)
    data = with_header(header, diff_files(ENGINES["vllm"], before, after))
    assert git_apply(read_diff(data, "written"), before) == after


@given(st.lists(st.lists(st.text(max_size=8), max_size=4), min_size=1, max_size=3))
def test_a_rewritten_series_has_exactly_the_given_order(tmp_path_factory, rounds):
    folder = tmp_path_factory.mktemp("series")
    for titles in rounds:
        names = []
        for title in titles:
            names.append(new_name(title, names))
        transaction.write_all(rewrite(folder, dict.fromkeys(names, b"x")))
        assert patch_names(folder, "series") == names
