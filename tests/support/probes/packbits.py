"""Uses a FlashInfer module that no bundle holds, and prints its result beside NumPy's."""

import importlib
import json
import sys

importlib.import_module(sys.argv[1])
flashinfer, numpy, torch = map(importlib.import_module, ("flashinfer", "numpy", "torch"))
bits = torch.rand(1000, generator=torch.Generator().manual_seed(0)) < 0.5
print(
    json.dumps([flashinfer.packbits(bits.cuda()).tolist(), numpy.packbits(bits.numpy()).tolist()])
)
