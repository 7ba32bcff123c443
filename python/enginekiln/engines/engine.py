"""How each engine's repository maps to its wheel."""

from enum import Enum, auto
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import canonical_name

_NEVER_SHIPPED = frozenset(
    {"test", "tests", "docs", "docs_new", "benchmark", "benchmarks", "examples", "recipes"}
    | {"docker", "scripts", "tools", "ci", ".github", ".buildkite", ".gitignore"}
)
_PACKAGING = ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "requirements")


class Role(Enum):
    """What changing a file of the source tree does to the wheel."""

    SHIPPED = auto()
    NATIVE = auto()  # It is compiled into a binary.
    PACKAGING = auto()
    UNSHIPPED = auto()
    UNKNOWN = auto()


class Engine(NamedTuple):
    name: str
    package: str
    # (repository prefix, wheel prefix), for the folders that the wheel moves.
    moved: tuple[tuple[str, str], ...] = ()
    native: tuple[str, ...] = ()
    # False where the wheel holds every source that a patch can use.
    uses_sdist: bool = False
    compiles: bool = False  # Whether Bazel can build what its CMake files describe.
    has_jit: bool = True  # Whether it compiles at run time.
    tested_locks: tuple[
        str, ...
    ] = ()  # Where its sdist may list the versions that upstream tested.

    def tree_path(self, path: str) -> str:
        """The one name of a file that patches may spell as in the repository or the wheel."""
        for repository, wheel in self.moved:
            if path.startswith(repository):
                return wheel + path.removeprefix(repository)
        return path

    def repository_path(self, path: str) -> str:
        for repository, wheel in self.moved:
            if path.startswith(wheel):
                return repository + path.removeprefix(wheel)
        return path

    def role(self, path: str) -> Role:
        if path.startswith(self.package + "/"):
            return Role.SHIPPED
        if path.startswith(self.native):
            return Role.NATIVE
        if path.removeprefix("python/").startswith(_PACKAGING):
            return Role.PACKAGING
        top = path.partition("/")[0]
        return Role.UNSHIPPED if top in _NEVER_SHIPPED or top.endswith(".md") else Role.UNKNOWN


_CMAKE = ("csrc/", "cmake/", "CMakeLists.txt")
ENGINES = {
    engine.name: engine
    for engine in (
        Engine(
            "vllm",
            "vllm",
            native=(*_CMAKE, "rust/", "rust-toolchain.toml", "build_rust.sh"),
            uses_sdist=True,
            compiles=True,
            tested_locks=("requirements/test/cuda.txt", "requirements/test.txt"),
        ),
        Engine(
            "sglang",
            "sglang",
            moved=(("python/sglang/kernels/aot/", "sgl-kernel/"), ("python/sglang/", "sglang/")),
            native=("sgl-kernel/", "rust/", "proto/", "sgl-model-gateway/"),
        ),
        Engine(
            "sglang-kernel",
            "sgl_kernel",
            moved=(("sgl-kernel/python/sgl_kernel/", "sgl_kernel/"),),
            native=("sgl-kernel/", "include/", *_CMAKE),
            has_jit=False,
        ),
        Engine(
            "flashinfer-python",
            "flashinfer",
            moved=(("csrc/", "flashinfer/data/csrc/"), ("include/", "flashinfer/data/include/")),
        ),
    )
}


def is_cmake_source(path: str) -> bool:
    return path.startswith(_CMAKE)


def find_engine(name: str) -> Engine:
    name = canonical_name(name)
    engine = ENGINES.get(name) or ENGINES.get(f"{name}-python")
    if engine is None:
        raise InputError(f"{name} is not an engine. Choose one of: {' '.join(ENGINES)}")
    return engine
