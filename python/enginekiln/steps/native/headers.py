"""The steps that pack the headers of Python, torch and CUTLASS, which many compiles share."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, git
from enginekiln.base.text import decode
from enginekiln.engines.external import FETCHED_CUTLASS, SUBPROJECTS
from enginekiln.wheels.archive import Archive, Member, write_archive, write_files


class HeaderSet(NamedTuple):
    """Where a project's headers come from, and where a compile finds them."""

    locks: tuple[str, ...]  # In third_party/toolchains. With none, the lane's.
    packages: tuple[str, ...]
    places: dict[str, str]  # Where each folder or file of theirs goes.
    includes: tuple[str, ...] = ()


_OLDER, _NEWER = "flashinfer/data/cutlass/", "vllm/third_party/fmha_sm100/cutlass/"
# FlashInfer has copies of the two headers that vLLM takes from CUTLASS's examples.
_COPIES = "flashinfer/data/include/flashinfer/attention/blackwell/"
_EXAMPLES = {
    f"{_COPIES}common/pow_2.hpp": "cutlass/examples/77_blackwell_fmha/common/pow_2.hpp",
    f"{_COPIES}kernel/gather_tensor.hpp": "cutlass/examples/common/gather_tensor.hpp",
}
_FOLDERS = ("include/", "tools/util/include/")

ARCHIVE = "headers.zip"
PYTHON, TORCH = "python", "torch"
SETS = {
    PYTHON: HeaderSet((), (), {}, ("python",)),
    TORCH: HeaderSet(
        (),
        # torch's headers, and some of CUTLASS's, include those of these libraries.
        ("torch", "nvidia-cublas", "nvidia-curand", "nvidia-cusolver", "nvidia-cusparse"),
        {folder: folder for folder in ("torch/include/", "nvidia/cu13/include/")},
        ("torch/include", "torch/include/torch/csrc/api/include"),
    ),
    "cutlass-4.4.2": HeaderSet(
        ("cmake",),
        ("flashinfer-python",),
        {_OLDER + folder: f"cutlass/{folder}" for folder in _FOLDERS} | _EXAMPLES,
    ),
    "cutlass-4.8.0": HeaderSet(
        ("cmake", "cutlass"),
        ("flashinfer-python", "vllm"),
        {_NEWER + folder: f"cutlass/{folder}" for folder in _FOLDERS} | _EXAMPLES,
    ),
}
# These copies of CUTLASS come from git, and each set is named after its pin.
FROM_GIT = {each.cutlass_pin: _FOLDERS for each in SUBPROJECTS} | {
    FETCHED_CUTLASS.name: (*_FOLDERS, "examples/77_blackwell_fmha/", "examples/common/")
}
SETS |= {
    name: HeaderSet((), (name,), {folder: f"{name}/{folder}" for folder in folders})
    for name, folders in FROM_GIT.items()
}
# By the revision that upstream names. No registry has CUTLASS itself, and no package has 4.7.1.
CUTLASS = {"v4.4.2": "cutlass-4.4.2", "v4.7.1": "cutlass-4.8.0", "v4.8.0": "cutlass-4.8.0"}
CUTLASS |= {name: name for name in FROM_GIT}
_OF_TORCH = re.compile(r"(torch|ATen|c10|caffe2|pybind11)/|cu(blas|rand|solver|sparse)")
# Upstream's build applies these to torch's headers.
TORCH_FIXES = "cmake/patches/pytorch"


def sets_for(included: Iterable[str], cutlass: str | None) -> list[str]:
    """Name the sets that a source needs. `cutlass` is upstream's revision, if it uses CUTLASS."""
    torch = cutlass or any(map(_OF_TORCH.match, included))
    return [PYTHON, *[TORCH] * bool(torch), *([CUTLASS[cutlass]] if cutlass else [])]


def pack_python(*, python: Path, out: Path) -> None:
    """Write the headers of the pinned Python as an archive."""
    (folder,) = python.glob("include/python3*")
    names = sorted(path.relative_to(folder) for path in folder.rglob("*.h"))
    files = {f"site/python/{name}": (folder / name).read_bytes() for name in names}
    write_files(out / ARCHIVE, files)


def pack(*, name: str, wheels: Sequence[Path], fixes: Sequence[Path] = (), out: Path) -> None:
    """Copy a set's headers from wheels into an archive, and apply upstream's patches to them."""
    places = SETS[name].places
    with ExitStack() as stack:
        members = {
            f"site/{places[prefix]}{path.removeprefix(prefix)}": archive.member(path)
            for archive in (stack.enter_context(Archive(wheel)) for wheel in wheels)
            for path in archive.names
            for prefix in places
            if path.startswith(prefix)
        }
        for fix in fixes:
            members |= _fixed(members, fix.read_bytes())
        renamed = (member._replace(name=path) for path, member in sorted(members.items()))
        write_archive(out / ARCHIVE, renamed)


def _fixed(members: dict[str, Member], fix: bytes) -> Iterator[tuple[str, Member]]:
    """Apply one patch to torch's headers, and yield those that it changes."""
    root = "site/torch/include/"
    paths = [p for p in re.findall(r"(?m)^\+\+\+ b/(\S+)", decode(fix)) if root + p in members]
    files = {path: bytes(members[root + path].unpacked()) for path in paths}
    # As in upstream's build, a torch that no longer has the fault is left as it is.
    if not all(line in b"".join(files.values()) for line in re.findall(rb"(?m)^-(?!-- )(.*)", fix)):
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path, data in files.items():
            atomic.write_bytes(Path(scratch, path), data)
        git.output(Path(scratch), "apply", "--unidiff-zero", stdin=fix)
        for path in paths:
            yield root + path, Member.compress(path, Path(scratch, path).read_bytes())
