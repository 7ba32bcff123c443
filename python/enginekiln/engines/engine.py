"""The description of an engine, from which shared code learns all that is particular to it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from enginekiln.engines.api import Api
from enginekiln.engines.external import EXTERNALS, External
from enginekiln.gpu.arch import Arch

# A patch names a file that is installed beside the package, such as a `.pth`, under this folder.
SITE = "site-packages/"
CMAKE = ("csrc/", "include/", "cmake/", "CMakeLists.txt", *(each.folder for each in EXTERNALS))
_NEVER_SHIPPED = frozenset(
    {"test", "tests", "docs", "docs_new", "benchmark", "benchmarks", "examples", "recipes"}
    | {"docker", "scripts", "tools", "ci", ".github", ".buildkite", ".gitignore"}
)
_PACKAGING = ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "requirements")
_INSTALLERS_OWN = re.compile(rf"{SITE}[^/]*\.(dist-info|data)/")


class Role(Enum):
    """What changing a file of the source tree does to the wheel."""

    SHIPPED = auto()
    NATIVE = auto()  # It is compiled into a binary.
    OTHER_DEVICE = auto()  # It is compiled, but not for CUDA.
    REQUIREMENTS = auto()  # It lists what the wheel requires.
    PACKAGING = auto()
    UNSHIPPED = auto()
    UNKNOWN = auto()


class Launch(NamedTuple):
    """A start with default settings, as `doctor` sees it."""

    arch: Arch | None  # None asks what every GPU needs.
    variables: Mapping[str, str]
    packages: Collection[str]
    text_of: Callable[[str], str]  # A file of the installed engine's folder.


class StartupCompile(NamedTuple):
    """Kernels that a launch compiles, unless FlashInfer has modules that match every pattern."""

    what: str
    patterns: tuple[str, ...] = ()


class Jit(NamedTuple):
    """How to build, ahead of time, the modules that a package would compile at run time."""

    describer: str  # The function in `embedded.describe_modules` that asks the package.
    # Other projects' headers, which go to every compile whole: some name their includes by macros.
    shared_headers: tuple[str, ...] = ()
    read: tuple[str, ...] = ("",)  # The parts of the package that its generators need.
    has_small_modules: bool = False  # If so, one step describes many of them.
    # The next three are set where the modules go into a separate wheel.
    wheel: str = ""  # That wheel's name.
    lookup: str = ""  # The module of `embedded` that becomes its `__init__`.
    flag_sources: str = ""  # A pattern for the package's files that decide all modules' flags.


class JitModules(NamedTuple):
    """A prebuild step: compile the modules of a package that default settings load."""

    package: str
    names: Callable[[Arch], tuple[str, ...]]


# The modules that a kind of model loads by default, or None if it cannot run. It is given the
# architecture, and the numbers of the engine's version.
ModuleSet = Callable[[Arch, tuple[int, ...]], tuple[str, ...] | None]


class WarmCache(NamedTuple):
    """A prebuild step: collect what the engine would work out at its first start, as a wheel."""

    wheel: str
    collector: str  # The module of `embedded` that gathers it at build time.
    installer: str  # The module of `embedded` that puts it in place at run time.


class CacheFiles(NamedTuple):
    """What a kernel cache takes from an engine's own cache folder, as patterns for its paths."""

    for_any_launch: str  # Files whose names or contents tell the engine when they apply.
    for_this_launch: str  # Other files, which hold only for the same arguments and weights.
    # These make a start quicker, and are set only for a launch that is known to work with them.
    variables: Mapping[str, str] = {}


class Server(NamedTuple):
    """How upstream's container image starts the engine's server."""

    command: tuple[str, ...]
    port: int
    runs_commands: bool = False  # Whether arguments that start with no flag are a whole command.
    model_flag: tuple[str, ...] = ()  # What comes before the model's name.
    api: Api | None = None
    other_commands: tuple[tuple[str, ...], ...] = ()  # These start the same server.

    def arguments_for(self, model: str, others: Sequence[str]) -> list[str]:
        """Return the arguments that serve a model, which may be empty if `others` name one."""
        return [*((*self.model_flag, model) if model else ()), *others]


class OptionalPart(NamedTuple):
    """Programs that we cannot compile, and that a lane can remove as if they were a package."""

    name: str
    package: str  # Their name for `pin --remove`.
    sources: tuple[str, ...]  # The starts of their paths.
    members: str  # A pattern for their files in the wheel.

    def is_among(self, paths: Iterable[str]) -> bool:
        """Say whether any of these files is one of its sources."""
        return any(path.startswith(self.sources) for path in paths)


class Engine(NamedTuple):
    """A package that enginekiln patches: its layout, its caches, and what is prebuilt for it."""

    name: str
    package: str
    aliases: tuple[str, ...] = ()
    serves: bool = False  # False for a companion, such as FlashInfer.
    is_pruned: bool = True  # Otherwise it keeps all its GPU code, and gets no check at import.
    # (repository prefix, wheel prefix), for the folders that the wheel moves.
    moved: tuple[tuple[str, str], ...] = ()
    native: tuple[str, ...] = ()  # The paths whose files are compiled into its binaries.
    is_compiled: Callable[[str], bool] = lambda _path: False  # For files outside `native`.
    other_devices: tuple[str, ...] = ()  # The parts of `native` that no CUDA wheel holds.
    optional: tuple[OptionalPart, ...] = ()  # Also parts of `native`.
    repository: str = ""  # Upstream's git repository, whose tags are `v` and a version.
    # For a package with no tags that lives in another's repository: its folders there, old and new.
    folders: tuple[str, ...] = ()
    externals: tuple[External, ...] = ()  # The other repositories that its build fetches.
    # False where the wheel holds every source that a patch can use.
    uses_sdist: bool = False
    compiles: bool = False  # Whether `steps.native` can build what its CMake files describe.
    is_stripped: bool = False  # If so, nothing can be joined to its libraries.
    requirements: tuple[str, ...] = ()  # The files that its metadata's requirements come from.
    generated: tuple[str, ...] = ("/_version.py", "/_build_meta.py")  # Files that packaging writes.
    tested_locks: tuple[str, ...] = ()  # Where its sdist may list what upstream tested.
    image_paths: tuple[str, ...] = ()  # The folders that hold the package in upstream's images.
    image_folders: Mapping[str, str] = {}  # The working folder of each of those, by its name.
    # For a package that compiles at run time: the call that ends `embedded.jit_isolation`, and
    # whether a patched file (None if deleted) changes what it compiles.
    isolation: str = ""
    affects_jit: Callable[[str, bytes | None], bool] = lambda _path, _data: False
    jit: Jit | None = None
    prebuild: tuple[JitModules | WarmCache, ...] = ()  # What its bundles and images get ready-made.
    module_sets: Mapping[str, ModuleSet] = {}  # By the name that a lane or a recipe lists.
    compiles_at_launch: Callable[[Launch], Iterable[StartupCompile]] = lambda _launch: ()
    server: Server | None = None
    cache_files: CacheFiles | None = None

    @property
    def generator_paths(self) -> tuple[str, ...]:
        """The starts of the paths in its wheel that the generators of its JIT modules may read."""
        return tuple(f"{self.package}/{part}" for part in (self.jit.read if self.jit else ()))

    def tree_path(self, path: str) -> str:
        """Convert a path, given as in the repository or as in the wheel, to the one form we use."""
        if path.startswith(f"{SITE}{self.package}/"):
            return path.removeprefix(SITE)
        for repository, wheel in self.moved:
            if path.startswith(repository):
                return wheel + path.removeprefix(repository)
        return path

    def repository_path(self, path: str) -> str:
        """Convert a path in the wheel to the path in upstream's repository."""
        for repository, wheel in self.moved:
            if path.startswith(wheel):
                return repository + path.removeprefix(wheel)
        return path

    def lists_rocm_requirements(self, path: str) -> bool:
        """Say whether a file may list requirements of the engine's ROCm build."""
        is_listed = path in self.requirements and "cuda" not in path
        return is_listed or bool(re.fullmatch(r"requirements[/-]rocm\.txt", path))

    def role(self, path: str) -> Role:
        """Classify a file of the source tree by what changing it does to the wheel."""
        if self.is_compiled(path):
            return Role.NATIVE
        if path.startswith((self.package + "/", SITE)):
            return Role.PACKAGING if _INSTALLERS_OWN.match(path) else Role.SHIPPED
        if path.startswith(self.other_devices):
            return Role.OTHER_DEVICE
        if path.startswith(self.native):
            return Role.NATIVE
        if self.requirements and path.startswith("requirements"):
            return Role.REQUIREMENTS if path in self.requirements else Role.UNSHIPPED
        if path.removeprefix("python/").startswith(_PACKAGING):
            return Role.PACKAGING
        top = path.partition("/")[0]
        return Role.UNSHIPPED if top in _NEVER_SHIPPED or top.endswith(".md") else Role.UNKNOWN


def flag_value(words: Sequence[str], *flags: str) -> str | None:
    """Return the last value that any of these flags is given. `_` and `-` are alike in a flag."""
    found = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, has_value, value = word.partition("=")
        if flag.replace("_", "-") in flags:
            found = value if has_value else following
    return found


def is_cmake_source(path: str) -> bool:
    """Say whether a path is among those that a CMake build reads."""
    return path.startswith(CMAKE)
