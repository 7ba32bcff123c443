"""Lists the other repositories that an engine's build compiles, and that a patch may change."""

from typing import NamedTuple


class External(NamedTuple):
    """A repository that an engine's CMake files fetch. It joins the source tree as a folder."""

    name: str  # That folder, and the name of its pin.
    fetched_as: str  # Its name for CMake's FetchContent.
    declared_in: str  # The engine's file that gives its URL and its commit.
    # The starts of the paths that the build reads. With none, it is only a set of headers.
    parts: tuple[str, ...] = ()
    # A diff whose paths have one of these prefixes is for this repository, and not for the engine.
    own_prefixes: tuple[str, ...] = ()
    # These two are set for a subproject, which builds libraries with CMake files of its own.
    cutlass: str = ""  # The path of its submodule, which is pinned too.
    installed_in: str = ""  # The wheel's folder for its libraries.

    @property
    def folder(self) -> str:
        return f"{self.name}/"

    @property
    def build_file(self) -> str:
        """A subproject's first CMake file, which a source tree has only if it is pinned."""
        return f"{self.folder}CMakeLists.txt"

    @property
    def cutlass_pin(self) -> str:
        return f"{self.name}-cutlass"


FLASH_ATTENTION = External(
    "flash-attention",
    fetched_as="vllm-flash-attn",
    declared_in="cmake/external_projects/vllm_flash_attn.cmake",
    parts=("CMakeLists.txt", "cmake/", "csrc/", "hopper/"),
    own_prefixes=("csrc/flash_attn/", "hopper/"),
    cutlass="csrc/cutlass",
    installed_in="vllm/vllm_flash_attn",
)
SUBPROJECTS = (FLASH_ATTENTION,)

# sglang-kernel compiles parts of these into its own libraries.
FETCHED_CUTLASS = External("repo-cutlass", "repo-cutlass", "CMakeLists.txt")
OF_SGLANG_KERNEL = (
    FETCHED_CUTLASS,
    External("repo-flashinfer", "repo-flashinfer", "CMakeLists.txt", ("csrc/", "include/")),
    External(
        "repo-flash-attention",
        "repo-flash-attention",
        "CMakeLists.txt",
        ("csrc/flash_attn/", "hopper/"),
    ),
)
# The repositories that become folders of a source tree.
EXTERNALS = tuple(each for each in (*SUBPROJECTS, *OF_SGLANG_KERNEL) if each.parts)


def external_of(path: str) -> External | None:
    """Return the repository that a path of the source tree is in, unless it is the engine's."""
    return next((each for each in EXTERNALS if path.startswith(each.folder)), None)


def subproject_of(path: str) -> External | None:
    """Return the subproject that compiles a file, or None if the engine's own build does."""
    return next((each for each in SUBPROJECTS if path.startswith(each.folder)), None)
