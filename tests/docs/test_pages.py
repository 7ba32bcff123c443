"""Checks the manual's links, its `enginekiln` commands and its generated references."""

import re
import shlex
from pathlib import Path

import pytest
import references
from support import manual

from enginekiln.cli import make_parser

every_page = pytest.mark.parametrize("page", manual.pages(), ids=str)


def test_the_references_are_current():
    for page, text in references.pages(Path()).items():
        assert page.read_text() == text, "Run `tools/bazel run //tools:references`."
        assert "|  |" not in text, "An argument has no description."


@every_page
def test_each_link_has_its_page_and_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+\.md|)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]


# The contributors' commands need their examples, with which test_guides runs them.
@pytest.mark.parametrize("page", [p for p in manual.pages() if p.stem != "contributing"], ids=str)
def test_the_command_line_takes_each_command(page):
    for line in manual.command_lines(page, "enginekiln"):
        if len(words := shlex.split(line)) > 2:
            words = words[: words.index("--")] if "--" in words else words
            assert make_parser().parse_args(words).run
        else:  # The text also names a command alone.
            with pytest.raises(SystemExit, match="0"):
                make_parser().parse_args([*words, "--help"])


def test_each_patch_has_a_page():
    patches = {path.stem for path in Path("patches").rglob("*.patch")}
    assert patches == {page.stem for page in Path("docs/patches").iterdir()}
