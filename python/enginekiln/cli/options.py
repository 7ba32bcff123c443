"""Arguments that several commands share: `add_*` declares one, and `chosen_*` reads its value.

The main one is SPEC, which says what to build. It names an unpatched engine, such as a release or a
fork, or else a lane, which is such an engine together with its patches and its locked packages.
"""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING

from enginekiln.base import host
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import note, say, warn
from enginekiln.engines import engine_named
from enginekiln.fetch import urls
from enginekiln.fetch.pip_client import as_url
from enginekiln.gpu.arch import (
    ARCHITECTURES,
    EXAMPLES,
    REQUIRED_CPU,
    TYPICAL,
    Archs,
    archs_of,
    backend_of,
    format_archs,
    parse_archs,
    require_vendor,
    serving_gpus,
)
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.native_sources import changed_paths, with_sources
from enginekiln.lanes.platforms import PLATFORMS
from enginekiln.lanes.recipe import known_names
from enginekiln.lanes.specs import CompileOptions, Spec, resolve
from enginekiln.lanes.target import DEFAULT_PYTHON, Target
from enginekiln.lanes.vendors import backend_of_release, backend_of_spec
from enginekiln.patches.series import Patch, companion_folders, read_series, read_series_if_any
from enginekiln.pipeline.selection import Series, series_of, without

if TYPE_CHECKING:
    from enginekiln.workspace.edits import Edits

SPEC_HELP = (
    "a lane, a recipe, a package in either (vllm/flashinfer), a release (vllm==0.28.0), a wheel's "
    "path or URL, git+URL@COMMIT, a folder, env:PATH for a virtual environment, or oci:IMAGE"
)
SERIES_HELP = "a lane, or a package in it (vllm/flashinfer)"


class IndexUse(Enum):
    """What a command looks up in the indexes of --index, besides a release that SPEC names."""

    NOTHING = auto()
    COMPANIONS = auto()  # The other packages that --patches has a series for.
    RUNTIME = auto()  # The whole runtime, unless a lane pins it.
    LOCKING = auto()  # The whole runtime, even a lane's.


def _suggest(action: Action, choices: Callable[[], Iterable[object]]) -> None:
    """Offer `choices` in shell completion. Other values stay valid."""
    vars(action)["completer"] = lambda **_: list(map(str, choices()))


def _python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+", text):
        raise ArgumentTypeError(f"write {text!r} like {DEFAULT_PYTHON}")
    return text


def add_repeated(parser: ArgumentParser, flag: str, metavar: str, text: str) -> None:
    """Add an option that may be given several times."""
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def add_arch(parser: ArgumentParser, text: str) -> None:
    text += f", such as {EXAMPLES}; sm_120, 120 and 12.0 also work"
    _suggest(parser.add_argument("--arch", help=text), lambda: ARCHITECTURES)


def add_lane(parser: ArgumentParser, text: str, name: str = "lane") -> None:
    _suggest(parser.add_argument(name, help=text), known_names)


def add_patches(parser: ArgumentParser, has_without: bool = False) -> None:
    """Add --patches and, with `has_without`, --without."""
    text = "the folder of the series (default: the lane's)"
    parser.add_argument("--patches", type=Path, metavar="DIR", help=text)
    if has_without:
        add_repeated(parser, "--without", "PATCH", "leave this patch out; may be repeated")


def add_base_options(parser: ArgumentParser) -> None:
    """Add the options that say where the unpatched engine and its packages come from."""
    text = "for a source tree: the release or wheel with its compiled files (default: the nearest)"
    parser.add_argument("--binaries", metavar="SPEC", help=text)
    add_repeated(parser, "--index", "URL", "a package index to search first; may be repeated")


def add_spec_options(parser: ArgumentParser) -> None:
    """Add every option that takes part in resolving a SPEC."""
    add_base_options(parser)
    text = f"the CPython version (default: a lane's or a wheel's own, or {DEFAULT_PYTHON})"
    parser.add_argument("--python", type=_python_version, help=text)
    text = "the CPU of the machines that serve (default: a wheel's own, or this machine's)"
    parser.add_argument("--cpu", choices=list(PLATFORMS), help=text)


def add_spec(parser: ArgumentParser, default: str | None = None, if_absent: str = "") -> None:
    """Add SPEC. It may be left out if it has a `default`, or if `if_absent` says what that does."""
    text = f"{SPEC_HELP} (default: {default})" if default else SPEC_HELP + if_absent
    spec = parser.add_argument("spec", nargs="?" if default else None, default=default, help=text)
    if if_absent:  # With nargs="?", an option could no longer come between LANE and SPEC.
        spec.required = False
    _suggest(spec, known_names)
    add_spec_options(parser)


def add_build_options(parser: ArgumentParser, out: str = "") -> None:
    """Add the arguments of every command that builds. With `out`, that is the default of -o."""
    add_spec(parser)
    add_patches(parser, has_without=True)
    add_arch(parser, "the GPU, or several with commas between them (default: this machine's)")
    if out:
        text = f"the folder to write into (default: {out})"
        parser.add_argument("-o", "--out", type=Path, default=Path(out), metavar="DIR", help=text)
    text = "compile every extension whole, not only the sources that a patch affects"
    parser.add_argument("--compile-extensions", action="store_true", help=text)
    text = "turn upstream's PTX into machine code now, so that the driver need not at run time"
    parser.add_argument("--compile-ptx", action="store_true", help=text)


def chosen_build(arguments: Namespace, index_use: IndexUse) -> tuple[Spec, Archs]:
    """Resolve SPEC for a build. Return it with the GPUs of --arch, or else this machine's."""
    archs = () if arguments.arch is None else parse_archs(arguments.arch)
    if not (archs or serving_gpus(None)):
        raise UsageError(f"no GPU is visible here, so give --arch the one that serves: {EXAMPLES}")
    spec = chosen_spec(arguments, index_use=index_use)
    archs = archs or _own_archs(spec)
    return for_build(spec, arguments, archs), archs


def _own_archs(spec: Spec) -> Archs:
    """Return the architectures of this machine's GPUs, of the vendor that SPEC is for."""
    backend = backend_of_spec(spec)
    if not (archs := archs_of(serving_gpus(backend))):
        assert backend
        raise UsageError(
            f"{spec.release} is for {backend.platform}, and no GPU for that is visible here. To "
            f"build for another machine, give --arch its GPU, such as {TYPICAL[backend.vendor]}."
        )
    say(f"Building for this machine's {format_archs(archs, ' and ')}")
    return archs


def require_gpu(arguments: Namespace) -> None:
    """Refuse a command that starts the engine, if this machine has no GPU, or not --arch's."""
    archs = () if arguments.arch is None else parse_archs(arguments.arch)
    if not (gpus := backend_of(archs).visible_gpus() if archs else serving_gpus(None)):
        wanted = f" for {backend_of(archs).platform}" if archs else ""
        raise InputError(
            f"no GPU is visible{wanted}, and the server needs one. Check `nvidia-smi` or "
            "`amd-smi`, and CUDA_VISIBLE_DEVICES. To serve on another machine, use "
            "`enginekiln bundle`."
        )
    if archs and not set(archs) & set(archs_of(gpus)):
        raise UsageError(f"the {gpus[0].name} is {gpus[0].arch}. Leave --arch out.")


def chosen_target(arguments: Namespace) -> Target:
    default_cpu = host.cpu() if host.cpu() in PLATFORMS else host.DEFAULT_CPU
    return Target(arguments.cpu or default_cpu, arguments.python or DEFAULT_PYTHON)


def chosen_indexes(arguments: Namespace) -> list[str]:
    """Return the URLs of --index. Their credentials are kept in memory only, and never locked."""
    return [as_url(urls.set_login_aside(url)) for url in arguments.index]


def spec_for(arguments: Namespace, target: Target) -> Spec:
    """Resolve the SPEC argument for the given CPU and Python."""
    return resolve(arguments.spec, target, arguments.binaries, chosen_indexes(arguments))


def chosen_spec(
    arguments: Namespace, any_lock: bool = False, index_use: IndexUse = IndexUse.COMPANIONS
) -> Spec:
    """Resolve SPEC, and refuse each option that would have no effect on it.

    With `any_lock`, a lane needs no lock for this machine's CPU unless --cpu asks for it.
    """
    target = chosen_target(arguments)
    spec = spec_for(arguments, target)
    wanted, found = target.cpu, spec.target.cpu
    if found != wanted and spec.lane and (arguments.cpu or not any_lock):
        raise InputError(
            f"the lane {spec.lane.name} has no lock for {wanted}. Add one with "
            f"`{spec.lane.pin_command(wanted)}`, or give --cpu {found}."
        )
    require_chosen_target(arguments, spec)
    if index_use is not IndexUse.LOCKING:
        _require_use_of_indexes(arguments, spec, index_use)
    # A lane pins the sources that its own series needs.
    folder = vars(arguments).get("patches")
    paths = changed_paths(read_series_if_any(folder)) if folder else set()
    return with_sources(spec, paths)


def require_chosen_target(arguments: Namespace, spec: Spec) -> None:
    """Refuse a --cpu or a --python that SPEC is not for."""
    lane, wheel, found = spec.lane, spec.release.wheel.file, spec.target
    if arguments.cpu not in (None, found.cpu):
        raise UsageError(
            f"{wheel} is for {found.cpu}. Name a wheel for {arguments.cpu}, or leave --cpu out."
        )
    if (python := arguments.python) in (None, found.python):
        return
    if lane:
        raise UsageError(
            f"the lane {lane.name} is locked for Python {found.python}, not {python}. Leave "
            f"--python out, or lock a copy: `enginekiln pin NAME {lane.name} --python {python}`."
        )
    raise UsageError(
        f"the base {wheel} is for Python {found.python}. Name one for {python}, or leave "
        "--python out."
    )


def _require_use_of_indexes(arguments: Namespace, spec: Spec, use: IndexUse) -> None:
    """Refuse an --index in which the command would look nothing up."""
    if lane := spec.lane:
        # One of the lane's own indexes may be named again, for its login.
        if set(spec.indexes) != set(lane.indexes):
            raise UsageError(
                f"the lane {lane.name} pins all of its files, so --index would have no effect. "
                f"Lock it with that index: `enginekiln pin {lane.name} {lane.name} --index URL`."
            )
    elif arguments.index and spec.release.wheel.origin and not spec.release.source:
        patches = vars(arguments).get("patches")
        has_companions = use is IndexUse.COMPANIONS and patches and companion_folders(patches)
        if not (use is IndexUse.RUNTIME or has_companions):
            raise UsageError(
                f"{spec.release.wheel.file} is on no index, and this command needs no other "
                "package. Leave --index out."
            )


def for_build(spec: Spec, arguments: Namespace, archs: Archs) -> Spec:
    """Add the --compile-* options to a SPEC, and refuse one that cannot be built for `archs`."""
    # With an index, the lock may yet replace what the base requires.
    known = backend_of_release(spec.release) if arguments.index else backend_of_spec(spec)
    require_vendor(known, archs, f"the lane {spec.lane.name}" if spec.lane else str(spec.release))
    compiling = CompileOptions(arguments.compile_extensions, arguments.compile_ptx)
    spec = spec._replace(compiling=compiling)
    release, engine = spec.release, engine_named(spec.release.wheel.name)
    can_change = (backend := backend_of(archs)).changes_libraries
    if compiling.extensions and not can_change:
        raise UsageError(
            f"nothing is compiled for {backend.platform}. Leave --compile-extensions out."
        )
    if compiling.extensions and not (engine and engine.compiles and release.sdist):
        lacks = (
            "this base has no sdist" if engine and engine.compiles else "it has no rules for them"
        )
        raise UsageError(
            f"enginekiln cannot compile the extensions of {release}, because {lacks}. Leave "
            "--compile-extensions out."
        )
    if compiling.ptx and not (engine and spec.compiles_ptx and can_change):
        raise UsageError(f"{release} keeps its GPU code as it is. Leave --compile-ptx out.")
    for arch in () if arguments.cpu or release.wheel.file.endswith("-any.whl") else archs:
        if (cpu := REQUIRED_CPU.get(arch.name, spec.target.cpu)) != spec.target.cpu:
            raise UsageError(
                f"every {arch} machine has an {cpu} CPU, and this would be for {spec.target.cpu}. "
                f"Give --cpu {cpu}, or --cpu {spec.target.cpu} if you do mean that."
            )
    return spec


def chosen_patches(spec: Spec, folder: Path | None) -> list[Patch]:
    """Read the series in `folder`, which is the value of --patches, or else the lane's series."""
    if folder:
        patches = read_series(folder)
        if not (patches or (folder / "series").exists() or companion_folders(folder)):
            raise InputError(
                f"{folder} has no series, *.patch or *.diff file. "
                "Turn a script or an overlay folder into a patch with `enginekiln import`."
            )
        return patches
    patches = read_series_if_any(spec.patches) if spec.patches else []
    # An `upgrade` that runs meanwhile could have paired the old release with the new patches.
    if spec.lane and Lane.read(spec.lane.path) != spec.lane:
        raise InputError(f"the lane {spec.lane.name} changed while it was read. Run this again.")
    return patches


def chosen_series(spec: Spec, arguments: Namespace) -> list[Series]:
    """Read the patches of SPEC and of its other packages, less those that are to be left out."""
    patches, folder = chosen_patches(spec, arguments.patches), arguments.patches or spec.patches
    return without(series_of(spec, patches, folder), arguments.without)


def _edits(spec: Spec, arguments: Namespace) -> "list[Edits]":
    """List the unexported edits to the lane's series, unless --patches takes their place."""
    if not spec.lane or arguments.patches:
        return []
    from enginekiln.workspace.edits import unexported_edits  # noqa: PLC0415 - only lanes have any

    return unexported_edits(spec.lane)


def warn_of_edits(spec: Spec, arguments: Namespace, is_one_wheel: bool = False) -> None:
    """Name each work tree whose edits a command leaves out, because it builds the series."""
    for edits in _edits(spec, arguments):
        if not is_one_wheel or edits.series.release.wheel.name == spec.release.wheel.name:
            first = "commit them, and " * bool(edits.files)
            warn(
                f"this leaves out the edits in {edits}, which are not exported. To have them, "
                f"{first}run `enginekiln export {edits.series.name}`"
            )


def edited_series(spec: Spec, arguments: Namespace) -> list[Series]:
    """Do what `chosen_series` does, but take each series as its work tree has it, and say so."""
    if not (found := _edits(spec, arguments)):
        return chosen_series(spec, arguments)
    from enginekiln.workspace.edits import edited_patches  # noqa: PLC0415

    all_series = series_of(spec, chosen_patches(spec, None), spec.patches, edited_patches(found))
    for edits in found:
        note(f"this takes the edits in {edits}, which are not exported")
    return without(all_series, arguments.without)
