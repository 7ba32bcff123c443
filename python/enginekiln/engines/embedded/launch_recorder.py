"""Notes which JIT modules an engine's processes load, as the calls that would describe them again.

`enginekiln warm` puts this file on the path as `sitecustomize`, so every process of the launch runs
it. It imports nothing from enginekiln, and appends lines of JSON to `calls.jsonl` beside itself.
"""

import enum
import functools
import importlib
import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

LOG = "calls.jsonl"
_SGLANG_LOADER = "sglang.kernels.jit.utils.compile.loader"
_GENERATOR = re.compile(r"_?gen_\w+")
# The call that gave each of FlashInfer's modules, by the module's name.
_calls: dict[str, str] = {}


def _note(**fields: object) -> None:
    with Path(__file__).with_name(LOG).open("a") as log:
        log.write(json.dumps(fields) + "\n")


def _literal(value: object, site: str) -> str:
    """Write an argument as a module's name has it. Raise TypeError if that is not possible."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return f"{kind.__module__}.{kind.__qualname__}.{value.name}"
    if isinstance(value, str | os.PathLike):
        return repr(os.fsdecode(value).replace(f"{site}/", "{site}/"))
    if kind in (bool, int, float, types.NoneType) or str(kind) == "<class 'torch.dtype'>":
        return repr(value)
    if isinstance(value, list | tuple):
        items = [_literal(item, site) for item in value]
        joined = ", ".join(items)
        return f"[{joined}]" if isinstance(value, list) else f"({joined}{',' * (len(items) == 1)})"
    if isinstance(value, dict):
        pairs = (f"{_literal(key, site)}: {_literal(each, site)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    raise TypeError(f"one of its arguments is a {kind.__name__}")


def _call_text(
    module: types.ModuleType, name: str, arguments: Sequence[object], options: Mapping[str, object]
) -> str:
    site = str(Path(sys.modules[module.__name__.partition(".")[0]].__path__[0]).resolve().parent)
    words = [_literal(value, site) for value in arguments]
    words += [f"{key}={_literal(value, site)}" for key, value in options.items()]
    return f"{module.__name__}.{name}({', '.join(words)})"


def _after(owner: object, name: str, observe: Callable[..., None]) -> None:
    """Make a function also call `observe` with its result and its arguments."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def observed(*arguments: object, **options: object) -> object:
        result = function(*arguments, **options)
        observe(result, arguments, options)
        return result

    setattr(owner, name, observed)


def _watch_flashinfer(module: Any) -> None:  # noqa: ANN401 - one of FlashInfer's modules
    def generated(name: str, spec: Any, *given: Any) -> None:  # noqa: ANN401
        # An outer generator returns later, so its call wins if it can be written down.
        with suppress(TypeError, AttributeError):
            _calls[spec.name] = _call_text(module, name, *given)

    for name, value in list(vars(module).items()):
        is_own = callable(value) and getattr(value, "__module__", "") == module.__name__
        if is_own and _GENERATOR.fullmatch(name) and name != "gen_jit_spec":
            _after(module, name, functools.partial(generated, name))
    if module.__name__ == "flashinfer.jit.core":
        _after(
            getattr(module, "JitSpecNvcc", module.JitSpec),
            "load",
            lambda _, given, __: _note(name=given[0].name, call=_calls.get(given[0].name)),
        )
    if module.__name__ == "flashinfer.jit.cute_dsl_core" and hasattr(module, "_hash_source_files"):
        _after(
            module,
            "_hash_source_files",
            lambda digest, given, _: _note(digest=digest, files=list(map(str, given[0]))),
        )


def _watch_sglang(module: types.ModuleType) -> None:
    def loaded(_: object, arguments: Sequence[object], options: Mapping[str, object]) -> None:
        call = None
        with suppress(TypeError):
            call = _call_text(module, "load_jit", arguments, options)
        _note(name="_".join(map(str, arguments)), call=call)

    _after(module, "load_jit", loaded)


class _Finder(importlib.abc.MetaPathFinder):
    """Wraps a module's functions as soon as it has run, before another module imports them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not (name.startswith("flashinfer.") or name == _SGLANG_LOADER):
            return None
        # Another finder may have a loader of its own, as that of `sglang_prebuilt` does.
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            watch = _watch_sglang if name == _SGLANG_LOADER else _watch_flashinfer
            _after(spec.loader, "exec_module", lambda _, given, __: watch(given[0]))
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    # A patch may have added a `sitecustomize` too, which this one would hide.
    _others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (_next := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _next.loader:
        _next.loader.exec_module(types.ModuleType(__name__))
