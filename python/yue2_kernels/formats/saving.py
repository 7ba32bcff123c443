"""Writes a converted model as one safetensors file, and reads it back."""

import os
import tempfile
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

_FORMAT = "yue2_kernels 1"
PathLike = str | os.PathLike[str]


def _stored_name(name: str) -> str:
    """Return the file's name for a tensor of the model."""
    return name.replace("_proj.values", "_proj.value_bits")


def _refusal(path: PathLike, reason: str) -> ValueError:
    return ValueError(f"{path} {reason}; leave out saved=, and write it with save_quantized")


def write(path: Path, model: nn.Module, conversions: Set[str], source: str) -> None:
    """Write the file whole or not at all. `source` identifies the original weights."""
    from safetensors import SafetensorError  # noqa: PLC0415 - comes with YuE2
    from safetensors.torch import save_file  # noqa: PLC0415

    metadata = {"format": _FORMAT, "conversions": " ".join(sorted(conversions)), "source": source}
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            state = model.state_dict()
            tensors = {_stored_name(name): t.to("cpu", copy=True) for name, t in state.items()}
            save_file(tensors, whole := Path(scratch, "whole"), metadata)
            whole.replace(path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot write {path}: {reason}; choose another place") from None


class SavedModel(NamedTuple):
    """The contents of a saved file."""

    path: PathLike
    conversions: frozenset[str]  # The flags that changed its weights.
    source: str | None
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: PathLike) -> "SavedModel":
        """Map a file into memory, or refuse it if it has another format."""
        from safetensors import SafetensorError, safe_open  # noqa: PLC0415 - comes with YuE2

        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                metadata = file.metadata() or {}
                if (found := metadata.get("format")) != _FORMAT:
                    raise _refusal(path, f"has the format {found!r}, not {_FORMAT!r}")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise _refusal(path, f"cannot be read ({error})") from None
        conversions = frozenset(metadata.get("conversions", "").split())
        return cls(path, conversions, metadata.get("source"), tensors)

    def fill(self, model: nn.Module, conversions: Set[str], source: str) -> None:
        """Give the tensors to an empty model, unless the file was made for another one."""
        if self.conversions != conversions:
            held, wanted = sorted(self.conversions), sorted(conversions)
            raise _refusal(self.path, f"holds {held}, and this mode needs {wanted}")
        state = model.state_dict()
        expected = {_stored_name(name): tensor for name, tensor in state.items()}
        for name in sorted(expected.keys() | self.tensors.keys()):
            ours, theirs = (
                f"{side[name].dtype} {list(side[name].shape)}" if name in side else "nothing"
                for side in (expected, self.tensors)
            )
            if ours != theirs:
                raise _refusal(self.path, f"has {theirs} for {name}, where this model has {ours}")
        if self.source != source:
            raise _refusal(self.path, "was made from other weights than this pipeline's")
        model.load_state_dict({key: self.tensors[_stored_name(key)] for key in state}, assign=True)
