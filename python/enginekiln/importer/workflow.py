"""From a source of any kind to one more patch in a folder."""

import hashlib
import re
from pathlib import Path

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import warn
from enginekiln.base.text import decode_saved
from enginekiln.engines.source import SourceTree
from enginekiln.importer.change import Change, listing
from enginekiln.importer.diffs import import_diff
from enginekiln.importer.overlays import import_overlay
from enginekiln.importer.paths import reason_to_leave_out
from enginekiln.importer.scripts import running
from enginekiln.importer.sources import Source
from enginekiln.lanes.target import Target
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.differ import diff_files
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.series import Patch, read_patch_bytes, read_series_if_any
from enginekiln.patches.series_writer import append, new_name, with_header
from enginekiln.steps.plan import make_plan

_SAYS_NOTHING = {"install", "run", "apply", "patch", "overlay", "files", "vllm", "sglang"}


def import_patch(
    release: SourceTree,
    target: Target,
    source: Source,
    folder: Path,
    options: running.Options,
    force: bool,
) -> Path:
    earlier = read_series_if_any(folder)
    tree = PatchedTree(release)
    for patch in earlier:
        tree.apply(patch)
    change = _change(tree, source, options, force)
    after = _kept(tree, change, source)
    if not after:
        raise InputError(f"{source} changes nothing in the wheel of {release} with this series.")
    title = _title(source.path)
    name = new_name(title, {path.name for path in folder.glob("*")})
    data = patch_text(tree, after, _header(change, title, source, release))
    prove(tree, target, [*earlier, Patch(name, str(source), read_diff(data, str(source)))], after)
    append(folder, earlier, name, data)
    return folder / name


def patch_text(tree: PatchedTree, after: Files, header: str) -> bytes:
    before = {path: tree.get(path) for path in after}
    return with_header(header, diff_files(tree.source.engine, before, after))


def prove(tree: PatchedTree, target: Target, series: list[Patch], after: Files) -> None:
    """That a build takes the last patch, and gets `after` from it. The tree moves on to that."""
    plan, source = make_plan(tree.source, series, target), series[-1].source
    if refusal := plan.outcomes[-1].refusal:
        raise InputError(refusal)
    # The plan's tree comes from the bytes to be stored, by the way that a build takes.
    tree.changes.update(after)
    paths = sorted({*tree.changes, *plan.tree.changes})
    if lost := [path for path in paths if plan.tree.get(path) != tree.get(path)]:
        raise InputError(
            f"a diff cannot hold what {source} does to {listing(lost)}. Leave that out."
        )
    for path, reason in plan.outcomes[-1].left_out.items():
        warn(f"{path} is in the patch, but {reason}")


def _kept(tree: PatchedTree, change: Change, source: Source) -> Files:
    """The files that change. Those that the wheel cannot take are named."""
    changed = {path: file for path, file in change.files.items() if file != tree.get(path)}
    reasons = {path: why for path in changed if (why := reason_to_leave_out(tree.source, path))}
    for reason in dict.fromkeys(reasons.values()):
        paths = [path for path in reasons if reasons[path] == reason]
        warn(f"what {source} does to {listing(paths)} is left out: {reason}")
    return {path: file for path, file in changed.items() if path not in reasons}


def _change(tree: PatchedTree, source: Source, options: running.Options, force: bool) -> Change:
    path = source.path
    data = b"" if path.is_dir() else read_patch_bytes(path, str(source))
    text = decode_saved(data, str(source))
    if path.is_dir() or _is_diff(path, text):
        if options.arguments or options.variables:
            raise UsageError(f"{source} is no script, so it takes no arguments or variables")
        return (
            import_overlay(tree, path, force)
            if path.is_dir()
            else import_diff(tree, data, str(source))
        )
    if "\0" in text or not text.strip():
        raise InputError(f"{source} is empty or binary. Give a diff, a script or a folder.")
    if source.address:
        raise InputError(f"{source} is a script. Save it, read it, and import that file.")
    return running.import_script(tree, path.resolve(), options, force)


def _is_diff(source: Path, text: str) -> bool:
    """By its content first: some scripts are named .patch, and some hold a diff."""
    if text.lstrip().startswith("#!") or source.suffix in (".py", ".sh"):
        return False
    start = re.search(r"(?:^|[\r\n])(diff --git |--- .*[\r\n]+\+\+\+ )", text)
    if start:
        return not re.search(r"<<-? *['\"]?\w+['\"]?.*\s*$", text[: start.start()])
    is_script = re.search(r"^(set -\w|python3? |sed -i|import \w|from \w+ import)", text, re.M)
    return source.suffix in (".patch", ".diff", ".eml", ".mbox") and not is_script


def _title(source: Path) -> str:
    path = source.resolve()
    stem = path.name if path.is_dir() else path.stem
    return path.parent.name if stem.lower() in _SAYS_NOTHING else re.sub(r"^patch[_-]", "", stem)


def _header(change: Change, title: str, source: Source, release: SourceTree) -> str:
    words = change.header.strip() or re.sub(r"[_-]+", " ", title).strip().capitalize()
    path = source.path.resolve()
    digest = "" if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    origin = (source.address or path.name) + (digest and f" (sha256 {digest})")
    return f"{words}\n\nImported from {origin}, on {release}."
