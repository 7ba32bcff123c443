"""Prints what vLLM's cache holds of a model at a first start, and what vLLM finds out itself."""

import dataclasses
import json
import sys

from vllm.model_executor.models import registry

model = registry.ModelRegistry.models[sys.argv[1]]
registry._run_in_subprocess = lambda _: None
seeded, fresh = (
    model.inspect_model_cls(),
    registry._ModelInfo.from_model_cls(model.load_model_cls()),
)
print(json.dumps([info and dataclasses.asdict(info) for info in (seeded, fresh)]))
