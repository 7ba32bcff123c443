"""Describes how to ask an engine's server for log-probabilities, and how to run its benchmark."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# Takes a path and a request's fields, and returns the JSON of the reply.
Post = Callable[..., Any]
# Takes the names of one of the server's flags, and returns its value, or None if it is not given.
FlagValue = Callable[..., str | None]
ALTERNATIVES = 5  # How many of the likeliest tokens a reply lists at each step.


class Token(NamedTuple):
    """A token with its log-probability, which is None where the server sends no number."""

    id: int
    logprob: float | None


class Reply(NamedTuple):
    """A greedy continuation of a prompt."""

    text: str
    tokens: Sequence[Token]
    alternatives: Sequence[Sequence[Token]]  # For each token, the likeliest ones at that step.


class Load(NamedTuple):
    """The requests of one round of a benchmark. Their prompts are random tokens."""

    concurrency: int
    input_length: int
    output_length: int

    @property
    def requests(self) -> int:
        return 2 * self.concurrency

    def arguments(self, url: str) -> list[str]:
        """Return the arguments that both engines' benchmarks have in common."""
        return [
            *("--base-url", url, "--disable-tqdm"),
            *("--num-prompts", str(self.requests), "--max-concurrency", str(self.concurrency)),
            *("--random-input-len", str(self.input_length)),
            *("--random-output-len", str(self.output_length)),
        ]


class Api(NamedTuple):
    """What `enginekiln test` needs to know of an engine."""

    complete: Callable[[Post, str, int], Reply]  # Takes a prompt and the most tokens to add.
    score: Callable[[Post, str], list[Token]]  # Gives a text's tokens, from the second one on.
    benchmark_modules: tuple[str, ...]  # The first that a release has is run as a program.
    benchmark_arguments: Callable[[FlagValue], list[str]]  # Those that `Load` does not give.
    result_flag: str  # Names the benchmark's JSON file.
    memory_flag: str  # Sets the fraction of the GPU's memory that the server takes.
    memory_shares: tuple[float, float]  # Its values that give each of two servers about 40%.
    key_variable: str = ""  # Makes the server demand an API key, as --api-key does.
