"""Reads a YAML file of settings as text, and remembers each value's line for error messages.

Every scalar stays as it was written, so `0.90`, `010` and `off` reach a program unchanged.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML, error, nodes

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved


class Value(NamedTuple):
    """A value of a YAML file, which can be read as text, as a list or as a mapping."""

    path: Path
    name: str  # Its key, for messages.
    node: nodes.Node

    @classmethod
    def read(cls, path: Path) -> "Value":
        """Parse a file that holds one YAML document."""
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, data: bytes, path: Path) -> "Value":
        """Parse the content of such a file."""
        try:
            node = YAML(typ="safe", pure=True).compose(decode_saved(data, path))
        except error.MarkedYAMLError as cause:
            where = f"{path}:{cause.problem_mark.line + 1}"
            raise InputError(f"{where}: this is not YAML: {cause.problem}. Correct it.") from None
        except (error.YAMLError, RecursionError):
            raise InputError(f"{path} is not YAML. Save it as UTF-8 text.") from None
        if node is None:
            raise InputError(f"{path} is empty. Fill it in, or remove it.")
        return cls(path, "the file", node)

    @property
    def where(self) -> str:
        """The file and the line, as in `recipes/a.yaml:3`."""
        return f"{self.path}:{self.node.start_mark.line + 1}"

    def error(self, message: str) -> InputError:
        """Return an error that starts with this value's place."""
        return InputError(f"{self.where}: {message}")

    @property
    def _is_left_out(self) -> bool:
        return isinstance(self.node, nodes.ScalarNode) and not (self.node.value or self.node.style)

    def text(self) -> str:
        """Return a scalar's text."""
        if not isinstance(self.node, nodes.ScalarNode):
            raise self.error(f"{self.name} takes text here. Put this value in quotes.")
        if "\0" in self.node.value:
            raise self.error(f"{self.name} has a NUL character. Remove it.")
        return str(self.node.value)

    def items(self) -> list["Value"]:
        """Return a list's items. A key with no value gives none."""
        if self._is_left_out:
            return []
        if not isinstance(self.node, nodes.SequenceNode):
            raise self.error(f"{self.name} takes a list. Write it like [one, two].")
        return [self._replace(node=item) for item in self.node.value]

    def mapping(self, known: Collection[str] | None = None) -> dict[str, "Value"]:
        """Return a mapping's values by key. If `known` is given, no other key is allowed."""
        if self._is_left_out:
            return {}
        if not isinstance(self.node, nodes.MappingNode):
            raise self.error(f"{self.name} takes names with values. Write each as `name: value`.")
        found: dict[str, Value] = {}
        for key_node, node in self.node.value:
            name = (key := self._replace(node=key_node)).text()
            if known is not None and name not in known:
                raise key.error(f"unknown key {name!r}. Choose among: {' '.join(known)}")
            if name in found:
                raise key.error(f"{name!r} is given twice. Remove one.")
            found[name] = Value(self.path, repr(name), node)
        return found
