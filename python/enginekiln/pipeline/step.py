"""The nodes of the build graph: steps, and the kinds of arguments that connect them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

from enginekiln.base.derived import Fingerprint, content_hash, sha256_of
from enginekiln.base.folders import lock_path
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.target import Target
from enginekiln.patches.series import Patch


class Output(NamedTuple):
    """A file that another step writes or, with no `file`, that step's whole folder."""

    step: "Step"
    file: str = ""


class Tool(NamedTuple):
    """The folder of a lock in third_party/toolchains, unpacked."""

    name: str


class Data(NamedTuple):
    """A file whose contents the graph holds."""

    name: str
    content: bytes


# A step's function gets a path for each of these, and any other value as it is.
File = Output | Pin | Tool | Data
Value = File | str | bool | Target | Lane | Release | Patch
Argument = Value | Sequence[Value] | None  # None leaves the function's default.


def items_of(argument: Value | Sequence[Value]) -> list[Value]:
    """Return a list's items, or any other argument as a list of one. Records are tuples too."""
    return argument if isinstance(argument, list) else [cast(Value, argument)]


class Cache(NamedTuple):
    """Where the command line keeps a step's folder. Bazel has a cache of its own."""

    path: Callable[[str], Path]  # Takes the step's cache key.
    fingerprint: Fingerprint = content_hash  # How its files are verified before each use.


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a function in `enginekiln.steps`."""

    name: str  # Unique within a lane, and the same after an edit. It names Bazel's target.
    function: str  # Such as `wheel.prune`.
    arguments: Mapping[str, Argument]
    message: str  # Shown while the step runs.
    outputs: Sequence[str] = ()  # The files that it writes. None are listed for a whole folder.
    cache: Cache | None = None
    # For a slow step, the only files of enginekiln that it runs. It is repeated only when they
    # or the contents of its inputs change, and it runs beside others of its kind.
    code: Sequence[str] = ()
    memory_gb: int = 1
    # If set, a step for several architectures needs it only for these, which spaces separate.
    arch: str = ""
    # "local" keeps a step with gigabytes of inputs off executors. "in place" also keeps it out
    # of Bazel's sandbox and cache, which would copy its gigabytes of outputs.
    placement: str = ""
    # One of its inputs. If that file is empty, so are all outputs. The function sees to that in
    # Bazel, and the command line does not even make the other inputs.
    condition: Output | None = None

    def values(self) -> Iterator[tuple[str, Value]]:
        """Yield each argument's name and value, once for each item of a list."""
        for name, argument in self.arguments.items():
            if argument is not None:
                for value in items_of(argument):
                    yield name, value

    @cached_property
    def inputs(self) -> list["Step"]:
        """The steps whose outputs this one reads."""
        return [value.step for _, value in self.values() if isinstance(value, Output)]

    @cached_property
    def key(self) -> str:
        """A hash of the function and of all that leads to its arguments."""
        return self.hash(lambda output: output.step.key)

    def hash(self, hash_output: Callable[[Output], str]) -> str:
        """Hash the function and its arguments, using `hash_output` for other steps' outputs."""

        def identity(value: Value) -> object:
            if isinstance(value, Output):
                return value.file, hash_output(value)
            if isinstance(value, Pin):
                return value.file, value.sha256
            if isinstance(value, Tool):
                return value.name, (lock := lock_path(value.name)).exists() and sha256_of(lock)
            if isinstance(value, Data):
                return value.name, hashlib.sha256(value.content).hexdigest()
            if isinstance(value, Patch):
                return value.name, value.diff.subject, value.sha256
            return value

        arguments = [(name, identity(value)) for name, value in self.values()]
        return hashlib.sha256(repr((self.function, arguments)).encode()).hexdigest()[:32]

    @property
    def output(self) -> Output:
        """The step's first file, or its folder if it lists none."""
        return Output(self, *self.outputs[:1])
