"""The refusal of a step whose effect only a real build can show."""

from typing import NamedTuple

from enginekiln.base.errors import InputError


class Unknown(NamedTuple):
    """One thing that a step needs, and that the replay cannot know."""

    what: str  # Completes "it ...".
    advice: str = ""  # A way to import the step without building the image.
    is_download: bool = False  # Whether it is a download, or something that one would have made.


def needs_network(what: str) -> Unknown:
    advice = "Save what it fetches in the context and COPY that, or import a diff by its URL"
    return Unknown(f"needs the network ({what})", advice, is_download=True)


def unknown_variable(name: str) -> Unknown:
    advice = f"Give it as --env {name}=VALUE, or add --force if the image does not set it"
    return Unknown(f"reads ${name}, which the base image may set", advice)


class UnknownEffectError(InputError):
    """A step depends on something that the replay does not know."""

    def __init__(self, what: str, advice: str = "", output: str = "") -> None:
        """`what` and `advice` are as in `Unknown`. `output` quotes what the step printed."""
        super().__init__(f"it {what}")
        self._advice, self._output = advice, output

    @classmethod
    def of(cls, unknown: Unknown, output: str = "") -> "UnknownEffectError":
        return cls(unknown.what, unknown.advice, output)

    def explained(self, commands: list[str], last_resort: str) -> str:
        """Return the whole message, with the commands that import the real result instead."""
        instead = " Import what a real build does:" if commands else ""
        lines = [
            f"{self}, so a replay cannot know its effect.{instead}",
            *(f"  {command}" for command in commands),
            f"{self._advice}. {last_resort}".strip() if self._advice else last_resort,
        ]
        return "\n".join(filter(None, [*lines, self._output]))
