"""Imports every model that an engine registers, and prints those that fail with the cause."""

import importlib
import json
import pkgutil
import sys

if sys.argv[1] == "vllm":
    from vllm.model_executor.models.registry import ModelRegistry

    loaders = {name: model.load_model_cls for name, model in ModelRegistry.models.items()}
else:
    from sglang.srt import models

    names = [module.name for module in pkgutil.iter_modules(models.__path__) if not module.ispkg]
    loaders = {n: lambda n=n: importlib.import_module(f"{models.__name__}.{n}") for n in names}

failed = {}
for name, load in loaders.items():
    try:
        load()
    except Exception as error:
        failed[name] = f"{type(error).__name__}: {error}"
print(json.dumps([len(loaders), failed]))
