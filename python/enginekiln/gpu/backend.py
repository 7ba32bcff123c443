"""The interface that hides a GPU vendor's names, binary formats and driver from shared code."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol


class Arch(NamedTuple):
    """A GPU architecture. Those of one vendor sort from the oldest to the newest."""

    major: int
    minor: int
    name: str  # Such as sm120.

    def __str__(self) -> str:
        return self.name


Archs = tuple[Arch, ...]


class Image(Protocol):
    """One source file's kernels, compiled for one target. `str` gives the target's name."""

    @property
    def span(self) -> range:
        """The image's bytes in its library."""

    @property
    def arch(self) -> Arch:
        """The architecture that the code was compiled for."""

    @property
    def is_native(self) -> bool:
        """Whether this is machine code, which the driver does not have to compile."""

    def runs_on(self, gpu: Arch) -> bool:
        """Say whether a GPU can run this code."""


class Container(Protocol):
    """The images of one source file, among which the driver chooses."""

    @property
    def offset(self) -> int:
        """The container's position in its library."""

    @property
    def images(self) -> Sequence[Image]:
        """All of its images."""

    def serving(self, gpu: Arch) -> Sequence[Image]:
        """Return the images that the driver would consider for a GPU."""


class Gpu(Protocol):
    """A GPU of this machine."""

    @property
    def name(self) -> str:
        """The name of its model, which tells two GPUs of one architecture apart."""

    @property
    def number(self) -> int:
        """Its place among this vendor's GPUs, in the order that `device_variables` counts by."""

    @property
    def arch(self) -> str:
        """The name of its architecture."""


class Toolkit(NamedTuple):
    """What a lock needs so that a vendor's packages work together."""

    compiler: Sequence[str] = ()  # The packages that compile kernels at run time.
    constraints: Sequence[str] = ()
    advice: str = ""  # For when the constraints cannot be met.


class Backend(ABC):
    """One vendor's GPUs. In each method, `source` names the library for error messages."""

    vendor: str  # As a lock names it.
    platform: str  # Such as CUDA.
    changes_libraries: bool  # Whether we prune them, and compile patches to their sources.
    needs_system_runtime: bool  # Whether its wheels may load a GPU runtime that no wheel holds.
    local_version: str  # A pattern for the part after the `+`, in the version of a build for it.
    torch_build: str  # A pattern for `torch/version.py` in such a build.
    torch_library: str  # The file in `torch/lib` that only such a build has.
    # The packages that need a build for it, which the usual index does not have.
    own_builds: tuple[str, ...] = ()
    package_prefixes: tuple[str, ...]  # How the names of its Python packages start.
    driver_mount: str  # Where container runtimes put its driver's `bin` and `lib` folders.
    driver_folders: tuple[str, ...]  # What its driver needs of the host, beyond the system's files.

    def is_named_in(self, version: str) -> bool:
        """Say whether a package's version, such as 1.0+rocm721, is that of a build for it."""
        return bool(re.search(self.local_version, version.partition("+")[2]))

    @abstractmethod
    def parse_arch(self, text: str) -> Arch | None:
        """Read any usual spelling of an architecture, or return None if it is not this vendor's."""

    @abstractmethod
    def containers(self, library: bytes | bytearray, source: str) -> Sequence[Container]:
        """List this vendor's GPU code in a library."""

    @abstractmethod
    def left_to_driver(
        self, library: bytes | bytearray, archs: Archs, source: str
    ) -> Iterator[tuple[Arch, bytes]]:
        """Yield each piece of code that the driver would have to compile for one of the GPUs."""

    @abstractmethod
    def prune(
        self, library: bytearray, archs: Archs, source: str, compiled: Mapping[str, bytes]
    ) -> bool:
        """Remove the code that none of the GPUs needs, and say whether the library changed.

        `compiled` may hold the machine code for what `left_to_driver` yields, by `compiled_name`.
        It then takes that code's place.
        """

    @abstractmethod
    def compiled_name(self, code: bytes, arch: Arch) -> str:
        """Name the result of compiling a piece of code for an architecture."""

    @abstractmethod
    def visible_gpus(self) -> Sequence[Gpu]:
        """List the GPUs that this process may use."""

    def serving_gpus(self) -> Sequence[Gpu]:
        """List the visible GPUs that a build is for, unless the user names others."""
        return self.visible_gpus()

    @abstractmethod
    def import_check(self, distribution: str, archs: Archs) -> bytes:
        """Return a Python module that fails to import where no GPU is one of `archs`."""

    @abstractmethod
    def device_variables(self, device: str) -> dict[str, str]:
        """Return the variables that show a process one GPU, or none if `device` is empty."""

    @abstractmethod
    def runtime_version(self, versions: Mapping[str, str]) -> str:
        """Find the GPU runtime's version, such as 13.0, among locked packages. It may be empty."""

    @abstractmethod
    def needed_major(self, base: str, linked: Iterable[str]) -> str:
        """Find the runtime's major version that a wheel is built for, as in `toolkit`, or ""."""

    @abstractmethod
    def package_suffix(self, version: str) -> str:
        """Return how a package's name ends if it is for this version of the runtime, if any."""

    @abstractmethod
    def toolkit(self, versions: Mapping[str, str], base: str, linked: Iterable[str]) -> Toolkit:
        """Say how to complete a lock, and refuse one whose GPU runtime does not fit the engine.

        `base` is the version of the engine's wheel, and `linked` are the libraries that it loads.
        """

    @abstractmethod
    def has_torch_libraries(self, versions: Mapping[str, str]) -> bool:
        """Say whether locked packages include those that only a torch for these GPUs requires."""

    @abstractmethod
    def torch_advice(self, versions: Mapping[str, str], base: str, build: str) -> str:
        """Say what to do about a locked torch that is not for these GPUs, or return "" if it is.

        `base` is the version of the engine's wheel, and `build` the text of `torch/version.py`.
        """

    @abstractmethod
    def runtime_libraries(self, version: str) -> set[str]:
        """Name the libraries that the driver and this version of the runtime provide."""

    @abstractmethod
    def container_variables(self, version: str, given: Mapping[str, str]) -> dict[str, str]:
        """Add to an image's variables those that make a container runtime pass it the GPUs."""
