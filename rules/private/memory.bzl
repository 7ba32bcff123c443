"""The memory that actions reserve, so that Bazel starts only as many as fit."""

# `resource_set` takes only top-level functions, so each size needs one.
def _1_gb(_os, _inputs):
    return {"cpu": 1, "memory": 1024}

def _2_gb(_os, _inputs):
    return {"cpu": 1, "memory": 2048}

def _4_gb(_os, _inputs):
    return {"cpu": 1, "memory": 4096}

def _6_gb(_os, _inputs):
    return {"cpu": 1, "memory": 6144}

def _8_gb(_os, _inputs):
    return {"cpu": 1, "memory": 8192}

def _12_gb(_os, _inputs):
    return {"cpu": 1, "memory": 12288}

def _24_gb(_os, _inputs):
    return {"cpu": 1, "memory": 24576}

# By the memory in GiB.
RESOURCES = {1: _1_gb, 2: _2_gb, 4: _4_gb, 6: _6_gb, 8: _8_gb, 12: _12_gb, 24: _24_gb}
