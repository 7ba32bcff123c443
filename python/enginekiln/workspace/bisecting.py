"""Finds the first patch with which a user's command fails.

Each trial builds the series up to some patch, so no patch lacks an earlier one that it depends on.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.base.reporting import note, say
from enginekiln.base.text import encode
from enginekiln.fetch.unpacking import unpack
from enginekiln.gpu.arch import TYPICAL, Archs, archs_of, require_vendor, serving_gpus
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.vendors import backend_of_spec
from enginekiln.patches.series import Patch
from enginekiln.patches.series_writer import with_header
from enginekiln.pipeline.build import build_wheel
from enginekiln.pipeline.selection import Series
from enginekiln.steps.plan import make_plan
from enginekiln.workspace import bisect_hook

SKIP = 125  # The exit code that means "cannot tell", as in `git bisect run`.
CANNOT_RUN = 126
_NOT_STARTED = (CANNOT_RUN, 127)  # A shell's exit codes for a program that it cannot run.
# For `enginekiln test`: a folder that lasts for the whole search, with the trial's series in it.
TRIAL_VARIABLE, TRIAL_PATCHES = "ENGINEKILN_BISECT", "patches"


class Outcome(NamedTuple):
    """The result of a bisection."""

    # The first bad patch or, after skipped trials, every patch that may be it. "" is the base.
    suspects: list[str]
    may_be_none: bool  # Whether the command may also pass with the whole series.
    runs: int

    @property
    def patch(self) -> str | None:
        """The first bad patch, if it is known for certain."""
        is_certain = len(self.suspects) == 1 and not self.may_be_none
        return self.suspects[0] or None if is_certain else None

    def __str__(self) -> str:
        if self.patch:
            return f"{self.patch} is the first bad patch."
        if not self.suspects:
            return "The command passes with every patch. Make it exit with 1 on the fault."
        if self.suspects == [""] and not self.may_be_none:
            return "The command fails with no patch too, so the base or the command is at fault."
        names = [name or "the base" for name in self.suspects] + ["none"] * self.may_be_none
        return f"Tries were skipped, so the first bad patch is one of: {', '.join(names)}."


def default_archs(spec: Spec) -> Archs:
    """Return the architectures of this machine's GPUs, for a bisection without --arch."""
    backend = backend_of_spec(spec)
    if archs := archs_of(serving_gpus(backend)):
        return archs
    typical = TYPICAL[(backend or spec.target.backend).vendor]
    note(f"no GPU for this base is visible, so the wheels are for {typical}. See --arch")
    return (typical,)


def search(names: Sequence[str], is_bad: Callable[[int], bool | None]) -> Outcome:
    """Search the patches by halves, without assuming that the base passes or the series fails.

    `is_bad(n)` tries the first n patches, and returns None if it cannot tell.
    """
    good, bad, skipped, runs = -1, len(names) + 1, set[int](), 0
    while untried := [count for count in range(good + 1, bad) if count not in skipped]:
        count = min(untried, key=lambda count: abs(2 * count - good - bad))
        verdict, runs = is_bad(count), runs + 1
        if verdict is None:
            skipped.add(count)
        else:
            good, bad = (good, count) if verdict else (count, bad)
    return Outcome(["", *names][good + 1 : bad + 1], bad > len(names), runs)


def bisect(all_series: list[Series], archs: Archs, command: list[str]) -> Outcome:
    """Build ever shorter or longer starts of the series, and run `command` on each."""
    # Companions come first, because the engine's patches may use what a companion's patches add.
    ordered = [*all_series[1:], all_series[0]]
    names = [series.prefix + patch.name for series in ordered for patch in series.patches]
    if not names:
        raise InputError("there are no patches to search. Name a lane that has some, or --patches.")
    # Otherwise every trial would be skipped, as one that does not build.
    require_vendor(backend_of_spec(all_series[0].spec), archs, str(all_series[0].spec.release))
    for series in ordered:
        with open_release(series.spec.release) as tree:
            make_plan(tree, series.patches, series.spec.target.on(*archs)).accepted()

    def is_bad(lasting: Path, count: int) -> bool | None:
        say(f"Trying {count} of {len(names)} patches" + (f", to {names[count - 1]}" * bool(count)))
        with atomic.scratch_beside(cache_folder() / "bundles/bisect") as scratch:
            wheels, left = [], count
            atomic.remove(lasting / TRIAL_PATCHES)
            for series in ordered:
                patches = series.patches[:left]
                _copy_series(patches, lasting / TRIAL_PATCHES / series.prefix)
                try:
                    wheels.append(build_wheel(series.spec, patches, archs, scratch / "wheels"))
                except InputError as error:
                    say(f"  skipped, as these do not build alone: {error}")
                    return None
                left -= len(patches)
            unpack(wheels, scratch / "site")
            with _python_path(scratch / "site") as folders:
                code = _run(command, wheels[-1], folders, lasting)
        verdict = None if code == SKIP else bool(code)
        say(f"  {({None: 'skipped', True: 'bad', False: 'good'})[verdict]} (exit code {code})")
        return verdict

    with atomic.scratch_beside(cache_folder() / "bundles/search") as lasting:
        return search(names, partial(is_bad, lasting))


def _copy_series(patches: list[Patch], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for patch in patches:
        (folder / patch.name).write_bytes(with_header(patch.diff.header, patch.diff.render()))
    (folder / "series").write_bytes(encode("".join(f"{patch.name}\n" for patch in patches)))


@contextmanager
def _python_path(site: Path) -> Iterator[list[str]]:
    """Yield the entries of PYTHONPATH with which Python imports the packages in `site`.

    They are in a temporary folder, as PYTHONPATH cannot hold a colon, which the cache's path may.
    """
    with tempfile.TemporaryDirectory(prefix="enginekiln-bisect-") as folder:
        if os.pathsep in folder:
            raise InputError(
                f"PYTHONPATH cannot name {folder}. Set TMPDIR to a path with no colon."
            )
        shutil.copyfile(bisect_hook.__file__, Path(folder, "sitecustomize.py"))
        (link := Path(folder, "site")).symlink_to(site.resolve())
        yield [folder, str(link)]


def _run(command: list[str], wheel: Path, folders: list[str], lasting: Path) -> int:
    """Run the user's command with `folders` first on PYTHONPATH. Return its exit code."""
    variables = os.environ | {
        TRIAL_VARIABLE: str(lasting),
        "ENGINEKILN_WHEEL": str(wheel),
        "PYTHONPATH": os.pathsep.join(filter(None, (*folders, os.environ.get("PYTHONPATH")))),
    }
    words = [word.replace("{wheel}", str(wheel)) for word in command]
    try:
        code = subprocess.run(words, env=variables, stdout=sys.stderr, check=False).returncode
    except OSError as error:
        raise InputError(f"cannot run {words[0]}: {error.strerror}. Correct the command.") from None
    if code == -signal.SIGINT:
        raise KeyboardInterrupt
    if code in _NOT_STARTED:
        raise InputError(f"the command gave {code}, so a program did not start. Correct it.")
    return code
