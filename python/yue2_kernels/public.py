"""Finds public YuE2's modules through a pipeline, as programs vendor it under other names."""

import importlib
import importlib.util
import sys

from yue2_kernels.state import Module


def _package(pipe: Module) -> str | None:
    for base in type(pipe).__mro__:
        package = getattr(sys.modules.get(base.__module__), "__package__", None)
        if package and importlib.util.find_spec(f"{package}.modeling_yue2"):
            return str(package)
    return None


def is_public(pipe: Module) -> bool:
    return _package(pipe) is not None


def public_module(pipe: Module, name: str) -> Module:
    if not (package := _package(pipe)):
        raise ValueError(f"this takes public YuE2's YuE2Pipeline, not a {type(pipe).__name__}")
    return importlib.import_module(f"{package}.{name}")


def stored_config(pipe: Module) -> Module:
    modeling = public_module(pipe, "modeling_yue2")
    return modeling.YuE2Config.from_pretrained(pipe.model_dir, local_files_only=True)


def model_config(pipe: Module) -> Module:
    """The config of the pipeline's model, without loading it."""
    return pipe._model.config if pipe._model else stored_config(pipe)
