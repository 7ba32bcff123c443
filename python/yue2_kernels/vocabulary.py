"""YuE2's special tokens, and the part of the vocabulary that each phase may emit."""

from typing import NamedTuple

import torch
from torch import Tensor

EOD = 151643
ABC_END = 151848
MUSIC_END = 151852
CODEC_OFFSET = 151853
CODEC_SIZE = 32768


class Phase(NamedTuple):
    """A token stage: ABC writes the score, and the semantic phase writes codec tokens."""

    name: str
    spans: tuple[slice, ...]  # Its rows of the head, in order.
    end_index: int  # Where the end token stands among those rows.
    end_token: int

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def select(self, full: Tensor, dim: int = -1, first: int = 0) -> Tensor:
        """Take this phase's part of a tensor whose `dim` counts tokens from `first`."""
        parts = [full.narrow(dim, s.start - first, s.stop - s.start) for s in self.spans]
        return torch.cat(parts, dim) if len(parts) > 1 else parts[0]

    def place(self, logits: Tensor, full: Tensor) -> None:
        """Copy this phase's logits to their places in a tensor as wide as the vocabulary."""
        sizes = [span.stop - span.start for span in self.spans]
        for span, part in zip(self.spans, logits.split(sizes, -1), strict=True):
            full[..., span] = part


ABC = Phase("abc", (slice(0, EOD), slice(ABC_END, ABC_END + 1)), EOD, ABC_END)
SEMANTIC = Phase("semantic", (slice(MUSIC_END, CODEC_OFFSET + CODEC_SIZE),), 0, MUSIC_END)
PHASES = (ABC, SEMANTIC)


def find_phase(name: str) -> Phase:
    """Return the phase of this name."""
    for phase in PHASES:
        if phase.name == name:
            return phase
    raise ValueError(f"phase must be 'abc' or 'semantic', not {name!r}")
