"""Arguments that several commands share: `add_*` declares one, and `chosen_*` reads its value.

The main one is SPEC, which says what to build. It names an unpatched engine, such as a release or a
fork, or else a lane, which is such an engine together with its patches and its locked packages.
"""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path

from enginekiln.base import host
from enginekiln.base.errors import InputError, UsageError
from enginekiln.fetch import urls
from enginekiln.fetch.pip_client import as_url
from enginekiln.gpu.arch import ARCHITECTURES
from enginekiln.lanes.lane import Lane, lane_files
from enginekiln.lanes.platforms import PLATFORMS
from enginekiln.lanes.specs import CompileOptions, Spec, resolve
from enginekiln.lanes.target import DEFAULT_PYTHON, Target
from enginekiln.patches.series import Patch, companion_folders, read_series, read_series_if_any
from enginekiln.pipeline.selection import Series, with_companions, without

SPEC_HELP = (
    "a lane, a package in it (vllm/flashinfer), a release (vllm==0.28.0), a wheel's path or URL, "
    "git+URL@COMMIT, a folder, env:PATH for a virtual environment, or oci:IMAGE"
)
SERIES_HELP = "a lane, or a package in it (vllm/flashinfer)"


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


def add_arch(parser: ArgumentParser, text: str, required: bool = False) -> None:
    text += f": {' '.join(map(str, ARCHITECTURES))}; sm_120, 120 and 12.0 also work"
    _suggest(parser.add_argument("--arch", required=required, help=text), lambda: ARCHITECTURES)


def add_lane(parser: ArgumentParser, text: str, name: str = "lane") -> None:
    _suggest(parser.add_argument(name, help=text), lane_files)


def add_patches(parser: ArgumentParser, has_without: bool = False) -> None:
    """Add --patches and, with `has_without`, --without."""
    text = "the folder of the series (default: the lane's)"
    parser.add_argument("--patches", type=Path, metavar="DIR", help=text)
    if has_without:
        add_repeated(parser, "--without", "PATCH", "leave this patch out; may be repeated")


def add_base_options(parser: ArgumentParser) -> None:
    """Add the options that say where the unpatched engine and its packages come from."""
    text = "for a source tree: the release or wheel to take the compiled files from"
    parser.add_argument("--binaries", metavar="SPEC", help=text)
    add_repeated(parser, "--index", "URL", "a package index to search first; may be repeated")


def add_spec_options(parser: ArgumentParser) -> None:
    """Add every option that takes part in resolving a SPEC."""
    add_base_options(parser)
    text = "the CPython version to pick a release's wheel for (default: %(default)s)"
    parser.add_argument("--python", type=_python_version, default=DEFAULT_PYTHON, help=text)
    text = "the CPU of the machines that serve (default: a wheel's own, or this machine's)"
    parser.add_argument("--cpu", choices=list(PLATFORMS), help=text)


def add_spec(parser: ArgumentParser, default: str | None = None) -> None:
    text = f"{SPEC_HELP} (default: {default})" if default else SPEC_HELP
    spec = parser.add_argument("spec", nargs="?" if default else None, default=default, help=text)
    _suggest(spec, lane_files)
    add_spec_options(parser)


def add_build_options(parser: ArgumentParser) -> None:
    """Add the arguments that `build`, `bundle` and `image` share."""
    add_spec(parser)
    add_patches(parser, has_without=True)
    add_arch(parser, "the GPU, or several with commas between them", required=True)
    text = "the folder to write into"
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help=text)
    text = "compile every extension whole, not only the sources that a patch affects"
    parser.add_argument("--compile-extensions", action="store_true", help=text)
    text = "turn upstream's PTX into machine code now, so that the driver need not at run time"
    parser.add_argument("--compile-ptx", action="store_true", help=text)


def chosen_target(arguments: Namespace) -> Target:
    default_cpu = host.cpu() if host.cpu() in PLATFORMS else host.DEFAULT_CPU
    return Target(arguments.cpu or default_cpu, arguments.python)


def chosen_indexes(arguments: Namespace) -> list[str]:
    """Return the URLs of --index. Their credentials are kept in memory only, and never locked."""
    return [as_url(urls.set_login_aside(url)) for url in arguments.index]


def spec_for(arguments: Namespace, target: Target) -> Spec:
    """Resolve the SPEC argument for the given CPU and Python."""
    return resolve(arguments.spec, target, arguments.binaries, chosen_indexes(arguments))


def chosen_spec(arguments: Namespace, any_lock: bool = False) -> Spec:
    """Resolve SPEC. With `any_lock`, accept a lane that has no lock for the chosen CPU."""
    target = chosen_target(arguments)
    spec = spec_for(arguments, target)
    wanted, found = target.cpu, spec.target.cpu
    if found != wanted and spec.lane and not any_lock:
        raise InputError(
            f"the lane {spec.lane.name} has no lock for {wanted}. Add one with "
            f"`{spec.lane.pin_command(wanted)}`, or give --cpu {found}."
        )
    if found != wanted and not spec.lane and arguments.cpu:
        wheel = spec.release.wheel.file
        raise UsageError(f"{wheel} is for {found}. Name a wheel for {wanted}, or leave --cpu out.")
    return spec


def chosen_build_spec(arguments: Namespace) -> Spec:
    """Resolve SPEC, together with the --compile-* options."""
    compiling = CompileOptions(arguments.compile_extensions, arguments.compile_ptx)
    return chosen_spec(arguments)._replace(compiling=compiling)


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
    """Read the patches of SPEC and of its lane's other packages, less those of --without."""
    patches, folder = chosen_patches(spec, arguments.patches), arguments.patches or spec.patches
    return without(with_companions(spec, patches, folder), arguments.without)
