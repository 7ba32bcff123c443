"""Finds the modules of public YuE2 through a pipeline, as programs vendor it under other names."""

import importlib
import importlib.util
import sys
from types import ModuleType

from yue2_kernels.interfaces import Config, Pipeline


def _package(pipe: object) -> str | None:
    for base in type(pipe).__mro__:
        package = getattr(sys.modules.get(base.__module__), "__package__", None)
        if package and importlib.util.find_spec(f"{package}.modeling_yue2"):
            return str(package)
    return None


def is_upstream(pipe: object) -> bool:
    """Say whether this is public YuE2's pipeline, or a subclass of it."""
    return _package(pipe) is not None


def upstream_module(pipe: Pipeline, name: str) -> ModuleType:
    """Import a module of the YuE2 package that made this pipeline."""
    if not (package := _package(pipe)):
        raise ValueError(f"this takes public YuE2's YuE2Pipeline, not a {type(pipe).__name__}")
    return importlib.import_module(f"{package}.{name}")


def stored_config(pipe: Pipeline) -> Config:
    """Read the config in the pipeline's model folder."""
    modeling = upstream_module(pipe, "modeling_yue2")
    return modeling.YuE2Config.from_pretrained(pipe.model_dir, local_files_only=True)


def model_config(pipe: Pipeline) -> Config:
    """Return the config of the pipeline's model, without loading the model."""
    return pipe._model.config if pipe._model else stored_config(pipe)
