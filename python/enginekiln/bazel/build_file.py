"""Writes steps of the build graph as the targets of a Bazel repository."""

from collections.abc import Mapping
from pathlib import Path

from enginekiln.base import document
from enginekiln.base.folders import cache_folder
from enginekiln.base.text import encode
from enginekiln.bazel import records
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.target import Target
from enginekiln.pipeline.graph.package import SEVERAL
from enginekiln.pipeline.step import Data, Output, Step, Tool

# For each tool's repository: the target with its files, and their folder there.
_TOOLS = {
    "cmake": ("packages", "/site"),
    "cuda": ("toolkit", "/site"),
    "gcc": ("all", "/"),
    "ptx": ("programs", "/site"),
    "python": ("headers", "/"),  # Every action has the interpreter already.
    "zstd": ("files", "/"),
}

Attribute = str | int | list[str]


def _literal(value: Attribute) -> str:
    """Write a Starlark literal. Any byte of a user's text that could end it is escaped."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return repr(value)
    if value.isascii() and value.isprintable():
        return repr(value)
    return '"' + "".join(f"\\{byte:03o}" for byte in encode(value)) + '"'


class BuildFile:
    """The targets of one repository. `owners` names the repository of each step, by its key."""

    def __init__(self, name: str, folder: Path, owners: Mapping[str, str], rules: str) -> None:
        self._name, self._folder, self._owners = name, folder, owners
        self._downloads: dict[str, Pin] = {}
        self._lines = [
            f"load({rules!r}, 'step')",
            "package(default_visibility = ['//visibility:public'])",
        ]

    def add_alias(self, name: str, step: Step) -> None:
        """Give a step another name."""
        self._add("alias", {"name": name, "actual": self._label(step)})

    def add_step(self, step: Step) -> None:
        """Add a step's target. The attributes are described in rules/private/step.bzl."""
        flags, paths, labels = [], [], dict[str, int]()
        for number, (name, value) in enumerate(step.values()):
            if isinstance(value, str | bool | Target):
                text = records.format_target(value) if isinstance(value, Target) else value
                flags.append(f"--{name}={text}")
                continue
            if isinstance(value, Output):
                label, part = self._label(value.step), value.file
            elif isinstance(value, Tool):
                target, part = _TOOLS[value.name.partition("_")[0]]
                label = f"@enginekiln_{value.name}//:{target}"
            elif isinstance(value, Pin):
                self._downloads[value.file] = value
                label, part = f"@{self._name}.files//:{value.file}", ""
            else:
                data = value if isinstance(value, Data) else Data("record", records.render(value))
                label, part = f"data/{step.name}/{number}/{data.name}", ""
                (self._folder / label).parent.mkdir(parents=True)
                (self._folder / label).write_bytes(data.content)
            paths.append(f"{name}:{labels.setdefault(label, len(labels))}:{part}")
        attributes: dict[str, Attribute] = {
            "name": step.name,
            "function": step.function,
            "flags": flags,
            "inputs": list(labels),
            "paths": paths,
            "outputs": list(step.outputs),
            "message": step.message,
            "code": list(step.code),
            "memory_gb": step.memory_gb,
            "arch": step.arch,
            "placement": step.placement,
            "is_for_several": SEVERAL in step.name.split("."),
            # A base image's gigabytes stay in enginekiln's cache, where they are found by digest.
            "cache": str(cache_folder()) if "base" in step.arguments else "",
        }
        self._add("step", {name: value for name, value in attributes.items() if value})

    def write(self) -> None:
        """Write the BUILD file, and the lock of the files that the repository `NAME.files` gets."""
        (self._folder / "BUILD.bazel").write_text("\n".join(self._lines) + "\n")
        pins = [pin.fields() for _, pin in sorted(self._downloads.items())]
        (self._folder / "downloads.json").write_bytes(document.render({"packages": pins}))

    def _label(self, step: Step) -> str:
        return f"@{self._owners[step.key]}//:{step.name}"

    def _add(self, rule: str, attributes: Mapping[str, Attribute]) -> None:
        listed = ", ".join(f"{name} = {_literal(value)}" for name, value in attributes.items())
        self._lines.append(f"{rule}({listed})")
