"""Imports diffs, scripts or overlay folders, each as one more patch at the end of a series."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import note, warn
from enginekiln.base.text import decode_saved
from enginekiln.base.transaction import write_all
from enginekiln.engines import ENGINES
from enginekiln.engines.source import SourceTree
from enginekiln.importer.change import Change, listing
from enginekiln.importer.diffs import import_diff, paths_in
from enginekiln.importer.draft import Draft
from enginekiln.importer.inputs import Input
from enginekiln.importer.options import ImportOptions
from enginekiln.importer.overlays import import_overlay
from enginekiln.importer.paths import reason_to_leave_out, refuse_other_packages
from enginekiln.importer.scripts import running
from enginekiln.importer.scripts.folders import main_script
from enginekiln.importer.storable import refuse_added_secrets
from enginekiln.lanes.pull_requests import PullRequest, merged_into, provenance_of
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.series import (
    Patch,
    companion_folders,
    read_patch_bytes,
    read_series,
    read_series_if_any,
)
from enginekiln.patches.series_writer import rewrite

# A file with such a name gives its patch the name of its folder instead.
_GENERIC_NAMES = {"install", "run", "apply", "patch", "overlay", "files"}
_GENERIC_NAMES |= {engine.package for engine in ENGINES.values() if engine.serves}
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash")
_DIFF_SUFFIXES = (".patch", ".diff", ".eml", ".mbox")
_SCRIPT_LINE = re.compile(r"^(set -\w|python3? |sed -i|import \w|from \w+ import)", re.M)
_DATA_KINDS = {
    **dict.fromkeys((".yml", ".yaml"), "a YAML file"),
    ".json": "a JSON file",
    ".toml": "a TOML file",
    ".md": "a Markdown file",
}


def import_patches(draft: Draft, inputs: Sequence[Input], options: ImportOptions) -> list[Path]:
    """Add a patch for each input and each package that it changes, and return the new files.

    Of several inputs, a pull request that the series or the base has already is passed over.
    """
    spec, series, paths = draft.spec, draft.own, []
    for given in inputs:
        request = PullRequest.at(given.address)
        if request and (same := _imported_from(request, [*series.earlier, *series.added])):
            cause = f"{given} is imported already, as {same.name}"
            if len(inputs) == 1:
                raise InputError(f"{cause}. `enginekiln upgrade LANE --refresh` updates it.")
            note(cause)
            continue
        try:
            paths += _add(draft, given, options)
        except InputError:
            if not (request and merged_into(spec.release, [request])):
                raise
            cause = f"{spec.release} has {request} already"
            if len(inputs) == 1:
                raise InputError(f"{cause}. There is nothing to import.") from None
            note(cause)
    return paths


def _imported_from(request: PullRequest, patches: list[Patch]) -> Patch | None:
    return next((p for p in patches if (own := provenance_of(p)) and own.request == request), None)


def _add(draft: Draft, given: Input, options: ImportOptions) -> list[Path]:
    """Apply one input after the series, and add its effect on each package as a patch."""
    release, title, added = draft.source, _title(given.path.resolve()), []
    if given.path.is_dir() and (script := main_script(given.path)):
        note(f"{given} has diffs, and {script.name} applies them")
        given = Input(script)
    change = _change(draft, given, options)
    if not options.force:
        refuse_other_packages(release, change.files, given)
    for name, files in {release.engine.name: change.files, **change.companions}.items():
        series, force, is_script = draft.series[name], options.force, change.is_script
        if after := shipped_changes(series.tree, change._replace(files=files), given):
            if not given.address:  # What is published is no secret of the user's.
                refuse_added_secrets(series.tree, after, given, force)
            header = _header(change, title, given, series.tree.source)
            added.append(series.add(after, title, header, str(given), force, is_script=is_script))
    if not added:
        raise InputError(f"{given} changes nothing in the wheel of {release} with this series.")
    return added


def import_once(
    given: Input, folder: Path, resumed: bool, into: Callable[[Path], list[Path]]
) -> list[Path]:
    """Run the import `into(folder)`, unless the last patches of the series are its result already.

    If `resumed` says that an interrupted command was just finished, those patches are the answer.
    Otherwise a repeat is an error.
    """
    path = (given.path.is_dir() and main_script(given.path)) or given.path
    places = [".", *(inner.name for inner in companion_folders(folder).values())]
    found = {place: series for place in places if (series := read_series_if_any(folder / place))}
    lasts = {
        place: series[-1]
        for place, series in found.items()
        if (
            digest_of(path) in series[-1].diff.header
            if path.is_file()
            else resumed and place == "."
        )
    }
    # Compare the effect, as a script may now have other arguments, or other files beside it.
    if lasts and (repeats := _repeated(folder, found, lasts, into)):
        if resumed:
            return [folder / place / lasts[place].name for place in repeats]
        names = listing([lasts[place].source for place in repeats])
        raise InputError(f"{given} changes nothing more: it is imported already, as {names}.")
    return into(folder)


def _repeated(
    folder: Path,
    found: Mapping[str, list[Patch]],
    lasts: Mapping[str, Patch],
    into: Callable[[Path], list[Path]],
) -> list[str]:
    """Import into a copy of the series without `lasts`. Return their folders if they come back."""
    with tempfile.TemporaryDirectory() as name, suppress(InputError):
        for place, series in found.items():
            earlier = series[:-1] if place in lasts else series
            files = {patch.name: (folder / place / patch.name).read_bytes() for patch in earlier}
            write_all(rewrite(Path(name, place), files))
        again = [str(path.parent.relative_to(name)) for path in into(Path(name))]
        digests = {place: read_series(Path(name, place))[-1].sha256 for place in again}
        if all(place in lasts and lasts[place].sha256 == digests[place] for place in again):
            return again
    return []


def digest_of(file: Path) -> str:
    return sha256_of(file)[:16]


def shipped_changes(tree: PatchedTree, change: Change, given: Input) -> Files:
    """Return the files that really change. Warn of those that no wheel can take, and drop them."""
    changed = {path: file for path, file in change.files.items() if file != tree.get(path)}
    reasons = {path: why for path in changed if (why := reason_to_leave_out(tree.source, path))}
    for reason in dict.fromkeys(reasons.values()):
        paths = [path for path in reasons if reasons[path] == reason]
        warn(f"what {given} does to {listing(paths)} is left out: {reason}")
    return {path: file for path, file in changed.items() if path not in reasons}


def diff_paths(given: Input) -> list[str]:
    """List the files that an input changes, if it is a diff."""
    data = b"" if given.path.is_dir() else read_patch_bytes(given.path, str(given))
    return paths_in(data) if _is_diff(given.path, decode_saved(data, str(given))) else []


def _change(draft: Draft, given: Input, options: ImportOptions) -> Change:
    """Tell which kind of input this is, and work out what it does to the tree."""
    tree, path = draft.own.tree, given.path
    data = b"" if path.is_dir() else read_patch_bytes(path, str(given))
    text = decode_saved(data, str(given))
    if path.is_dir() or _is_diff(path, text):
        if options.arguments or options.variables:
            raise UsageError(f"{given} is no script, so it takes no arguments or variables")
        if path.is_dir():
            return import_overlay(tree, path, options.force)
        return import_diff(tree, data, str(given), options.force)
    if "\0" in text or not text.strip():
        raise InputError(f"{given} is empty or binary. Give a diff, a script or a folder.")
    if kind := _other_kind(path, text):
        raise InputError(
            f"{given} is {kind}, and no diff, Dockerfile, or Python or shell script, so it is not "
            "run. If it is such a script, start it with a line like #!/bin/bash."
        )
    if given.address:
        raise InputError(f"{given} is a script. Save it, read it, and import that file.")
    return running.import_script(draft, path.resolve(), options)


def _other_kind(path: Path, text: str) -> str | None:
    """Say what kind of file this is, unless it shows itself to be a Python or shell script."""
    first = text.lstrip().partition("\n")[0]
    if first.startswith("#!"):
        is_known = re.search(r"python|\b(ba|da|z|k)?sh\b|\buv run\b", first)
        return None if is_known else f"a program for {first[2:].strip()[:60]}"
    if path.suffix in _SCRIPT_SUFFIXES:
        return None
    if kind := _DATA_KINDS.get(path.suffix.lower()):
        return kind
    code = re.sub(r"(?m)^\s*#.*", "", text).lstrip()
    is_misnamed = path.suffix in _DIFF_SUFFIXES and _SCRIPT_LINE.search(text)
    return None if is_misnamed or _SCRIPT_LINE.match(code) else "a text file"


def _is_diff(path: Path, text: str) -> bool:
    """Tell a diff from a script. Some scripts are named .patch, and some hold a diff."""
    if text.lstrip().startswith("#!") or path.suffix in _SCRIPT_SUFFIXES:
        return False
    start = re.search(r"(?:^|[\r\n])(diff --git |--- .*[\r\n]+\+\+\+ )", text)
    if start:
        return not re.search(r"<<-? *['\"]?\w+['\"]?.*\s*$", text[: start.start()])
    return path.suffix in _DIFF_SUFFIXES and not _SCRIPT_LINE.search(text)


def _title(path: Path) -> str:
    stem = path.name if path.is_dir() else path.stem
    return path.parent.name if stem.lower() in _GENERIC_NAMES else re.sub(r"^patch[_-]", "", stem)


def _header(change: Change, title: str, given: Input, release: SourceTree) -> str:
    """Write the patch's description, ending with where it was imported from."""
    words = change.header.strip() or re.sub(r"[_-]+", " ", title).strip().capitalize()
    path = given.path.resolve()
    origin = (given.address or path.name) + (
        "" if path.is_dir() else f" (sha256 {digest_of(path)})"
    )
    return f"{words}\n\n{origin_line(origin, release)}"


def origin_line(origin: str, release: SourceTree) -> str:
    """Say where a patch is from, in the form that `lanes.pull_requests` reads."""
    return f"Imported from {origin}, on {release}."
