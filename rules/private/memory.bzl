"""What a compile declares, by its GiB."""

# `resource_set` takes only top-level functions, so memory comes in steps.
def _1_gb(_os, _inputs):
    return {"cpu": 1, "memory": 1024}

def _4_gb(_os, _inputs):
    return {"cpu": 1, "memory": 4096}

def _12_gb(_os, _inputs):
    return {"cpu": 1, "memory": 12288}

MEMORY = {1: _1_gb, 4: _4_gb, 12: _12_gb}
