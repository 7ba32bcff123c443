"""No patch of a folder is left out in silence, and one that is commented out stays."""

import pytest

from enginekiln.base import transaction
from enginekiln.base.errors import InputError
from enginekiln.patches.series import patch_names
from enginekiln.patches.series_writer import rewrite


def fill(folder, *names, series=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    if series is not None:
        (folder / "series").write_text(series)


@pytest.mark.parametrize(
    "line", ["# off.patch", "#off.patch -p1", "  ## ./off.patch  # slow", "# off.patch: too slow"]
)
def test_a_line_that_is_commented_out_leaves_its_file_out(tmp_path, line):
    fill(tmp_path, "on.patch", "off.patch", series=f"on.patch\n{line}\n")
    assert patch_names(tmp_path, "p") == ["on.patch"]


@pytest.mark.parametrize("line", ["# needs off.patch", "# off.patch.old", "on.patch # off.patch"])
def test_a_comment_that_only_mentions_a_patch_does_not_disable_it(tmp_path, line):
    fill(tmp_path, "on.patch", "off.patch", series=f"{line}\n")
    with pytest.raises(InputError, match=r"off\.patch is not in p/series"):
        patch_names(tmp_path, "p")


def test_a_disabled_patch_stays_when_the_entry_below_it_is_removed(tmp_path):
    series = "a.patch\n# Too slow:\n# off.patch\n# b.patch is about B.\nb.patch\nc.patch\n"
    fill(tmp_path, "a.patch", "b.patch", "c.patch", "off.patch", series=series)
    transaction.write_all(rewrite(tmp_path, {"a.patch": b"x", "c.patch": b"x"}))
    assert (tmp_path / "series").read_text() == "a.patch\n# Too slow:\n# off.patch\nc.patch\n"
    transaction.write_all(rewrite(tmp_path, {}))
    assert (tmp_path / "series").read_text() == "# Too slow:\n# off.patch\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["off.patch", "series"]


@pytest.mark.parametrize("stray", ["fixes/b.patch", "fixes/more/b.DIFF", "b.patch.txt", "b.mbox"])
def test_a_patch_that_is_not_read_is_named(tmp_path, capsys, stray):
    fill(tmp_path, "a.patch", stray)
    with pytest.raises(InputError, match=f"p/{stray} would be left out"):
        patch_names(tmp_path, "p")
    fill(tmp_path, series=f"a.patch\n# {stray}\n")
    assert (patch_names(tmp_path, "p"), capsys.readouterr().err) == (["a.patch"], "")
    fill(tmp_path, series="a.patch\n")
    assert patch_names(tmp_path, "p") == ["a.patch"]
    assert f"p/{stray} is not in the series" in capsys.readouterr().err


def test_companions_hidden_folders_and_notes_are_not_taken_for_forgotten_patches(tmp_path):
    fill(
        tmp_path, "a.patch", "flashinfer/b.patch", "sglang-kernel/c.patch", ".pc/d.patch", "e/f.md"
    )
    assert patch_names(tmp_path, "p") == ["a.patch"]
