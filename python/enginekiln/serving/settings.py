"""Works out a server's arguments, and finds the usual reasons why it cannot start, at once."""

import errno
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError, UsageError
from enginekiln.engines.api import Api
from enginekiln.engines.engine import Server, flag_value
from enginekiln.fetch.origins.hub import hub_url
from enginekiln.lanes.recipe import Recipe
from enginekiln.serving.environment import Environment
from enginekiln.serving.launch import HOST

_MODEL_FLAGS = ("--model", "--model-path")
_HUB_SECONDS = 10


class Settings(NamedTuple):
    """What a server is started with."""

    server: Server
    arguments: list[str]  # They name the model too.
    env: Mapping[str, str]  # The recipe's and the lane's variables.
    model: str  # Empty if only a configuration file names it.

    @classmethod
    def of(
        cls, server: Server, recipe: Recipe | None, given: Sequence[str], env: Mapping[str, str]
    ) -> "Settings":
        """Put the user's arguments after the recipe's. A first one that is no flag is the model."""
        model, own = (recipe.model, list(recipe.args)) if recipe else ("", [])
        if given and not given[0].startswith("-"):
            model, *given = given
        elif flag_value(given, *_MODEL_FLAGS) is not None:
            model = ""
        # A recipe's file gets no shell to expand `~`.
        model, words = os.path.expanduser(model), [*own, *given]
        named = model or flag_value(words, *_MODEL_FLAGS) or ""
        if not named and flag_value(words, "--config") is None:
            raise UsageError(
                "there is no model to serve. Name one after `--`, as in "
                "`-- HuggingFaceTB/SmolLM2-135M-Instruct`, or in a recipe."
            )
        return cls(server, server.arguments_for(model, words), env, named)

    def value(self, *flags: str) -> str | None:
        """Return a flag's value, or None if it is not given."""
        return flag_value(self.arguments, *flags)

    def variables(self, environment: Environment) -> dict[str, str]:
        """Return all variables of a launch. As with an image, the user's win over the recipe's."""
        # The recipe's PYTHONPATH stays, though the environment drops the user's.
        return {**self.env, **environment.variables({**self.env, **os.environ})}

    @property
    def api(self) -> Api:
        """How to ask this server for log-probabilities, and how to run its benchmark."""
        assert self.server.api
        return self.server.api

    def api_key(self, variables: Mapping[str, str]) -> str:
        """Return the key that a server with these variables demands, or "" if it demands none."""
        return self.value("--api-key") or variables.get(self.api.key_variable, "")

    def with_memory_share(self, share: float) -> "Settings":
        """Let the server take at most this fraction of the GPU's memory."""
        flag = self.api.memory_flag
        if float(self.value(flag) or 1) <= share:
            return self
        return self._replace(arguments=[*self.arguments, f"{flag}={share}"])

    @property
    def address(self) -> tuple[str, int] | None:
        """The host and port to listen on, or None if only the engine can tell."""
        if self.value("--config", "--uds") is not None:
            return None
        port = self.value("--port") or str(self.server.port)
        if not (port.isdecimal() and int(port) < 1 << 16):
            raise UsageError(f"{port!r} is no port. Give --port a number below 65536.")
        return self.value("--host") or HOST, int(port)

    def on_this_machine(self) -> "Settings":
        """Keep the server from listening on every network, as vLLM does, unless --host says so."""
        if self.value("--host") is not None or not self.address:
            return self
        return self._replace(arguments=[*self.arguments, "--host", HOST])

    def require_free_port(self) -> None:
        if not (address := self.address):
            return
        with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise InputError(
                        f"port {address[1]} is in use. Stop the program that has it, or give "
                        "another after `--`, as in `-- --port 8123`."
                    ) from None
                raise InputError(
                    f"cannot listen on port {address[1]} of {address[0]}: {error.strerror}. Give "
                    "another --host or --port after `--`."
                ) from None

    def require_model(self) -> None:
        """Refuse a model that is neither on this machine nor on the hub."""
        model, variables = self.model, {**self.env, **os.environ}
        if not model or "://" in model or os.path.isfile(model):
            return
        if os.path.isdir(model):
            if not os.listdir(model):
                raise InputError(f"the model's folder {model} is empty. Put its files there.")
        elif not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+|/.*\.gguf)?", model):
            raise InputError(f"there is no model at {model}. Name its folder, or its hub name.")
        # With these, the engine looks in places that we do not know.
        elif self.value("--download-dir", "--hf-token") is None and not any(
            name.endswith("_USE_MODELSCOPE") for name in variables
        ):
            _require_on_hub("/".join(model.partition(":")[0].split("/")[:2]), variables)


def _require_on_hub(model: str, variables: Mapping[str, str]) -> None:
    """Look for a model where huggingface_hub does: in its cache, and then on the hub."""
    cache = variables.get("XDG_CACHE_HOME") or "~/.cache"
    home = Path(variables.get("HF_HOME") or f"{cache}/huggingface").expanduser()
    hub = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or home / "hub"
    if Path(hub, f"models--{model.replace('/', '--')}").expanduser().is_dir():
        return
    missing = f"the model {model} is no folder here, and is not in {hub}"
    if variables.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise InputError(f"{missing}. Name its folder, or unset HF_HUB_OFFLINE to download it.")
    import requests  # noqa: PLC0415 - slow to import

    saved = Path(variables.get("HF_TOKEN_PATH") or home / "token").expanduser()
    token = variables.get("HF_TOKEN") or variables.get("HUGGING_FACE_HUB_TOKEN")
    token = (token or (saved.read_text() if saved.is_file() else "")).strip()
    try:
        answer = requests.head(
            f"{hub_url(variables)}/{model}/resolve/main/config.json",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=_HUB_SECONDS,
        )
    except (requests.exceptions.SSLError, requests.ReadTimeout):
        return  # The engine may trust other certificates, and waits longer.
    except (requests.RequestException, ValueError):
        raise InputError(
            f"{missing}, and the hub cannot be reached. Name its folder, or check the network and "
            "HF_ENDPOINT."
        ) from None
    lacks_only_the_file = answer.headers.get("X-Error-Code") in (
        "EntryNotFound",
        "RevisionNotFound",
    )
    if answer.status_code in (401, 403, 404) and not lacks_only_the_file:
        raise InputError(
            f"{missing}, and the hub does not offer it. Check the name. For a private or gated "
            "model, set HF_TOKEN."
        )
