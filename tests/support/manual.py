"""The manual's pages, and the commands in them."""

import re
from pathlib import Path

# The tests that have a GPU, a compiler, Bazel, Nix or an executor run these. No test has Docker.
_ELSEWHERE = re.compile(
    r"\b(bazel|nix|enginekiln (executor|serve|test|warm)|vllm serve|curl|docker (build|run)"
    r"|python -m yue2_kernels|import mine/sglang-kernel) |pip install \.$",
    re.M,
)


def pages(root=Path()):
    return [root / "README.md", *sorted(root.glob("docs/**/*.md"))]


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", Path(page).read_text(), re.M | re.S)


def local_blocks(page):
    return [block for block in blocks(page) if not _ELSEWHERE.search(block)]


def command_lines(page, program):
    """Each use of a program in a block, or in the text, that has no word to fill in."""
    text = re.sub(r"^```.*?^```", "", Path(page).read_text(), flags=re.M | re.S)
    lines = re.findall(r"`([^`]+)`", text) + "".join(blocks(page)).splitlines()
    uses = (re.match(rf"(?:\w+=\S+ )*{program} ([^#|&]+)", " ".join(x.split())) for x in lines)
    return [use[1].strip() for use in uses if use and not re.search(r"\b[A-Z]+\b", use[1])]
