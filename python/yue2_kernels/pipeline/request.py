"""Remembers what `accelerate` was asked, as a closed pipeline must convert its model again."""

from dataclasses import dataclass

from yue2_kernels.formats.saving import PathLike
from yue2_kernels.formats.w4a4 import QuantConfig


@dataclass
class Request:
    """The arguments of `accelerate`."""

    mode: str
    warm: bool
    quant_config: QuantConfig
    saved: PathLike | None


def request_of(pipe: object) -> Request:
    """Return the request of an accelerated pipeline."""
    if (request := getattr(pipe, "_yue2_request", None)) is None:
        raise ValueError("call yue2_kernels.accelerate(pipe) first")
    return request
