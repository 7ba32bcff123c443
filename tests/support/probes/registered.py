"""Imports one extension without a driver, and prints what it registers as JSON."""

import ctypes
import importlib
import json
import os
import sys

import torch

driver, folder, name = sys.argv[1:]
ctypes.CDLL(driver)
# The stand-in for the driver has no functions, and nothing here calls one.
sys.setdlopenflags(os.RTLD_LAZY)
sys.path.insert(0, folder)
known = set(torch._C._dispatch_get_all_op_names())
module = importlib.import_module(name)
schemas = {
    f"{schema.name}.{schema.overload_name}".rstrip("."): str(schema)
    for schema in torch._C._jit_get_all_schemas()
}
ops = {
    op: [schemas.get(op)]
    + [
        key
        for key in ("CUDA", "CPU", "Meta", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
        if torch._C._dispatch_has_kernel_for_dispatch_key(op, key)
    ]
    for op in set(torch._C._dispatch_get_all_op_names()) - known
}
print(json.dumps(ops | {name: [] for name in dir(module) if not name.startswith("__")}))
