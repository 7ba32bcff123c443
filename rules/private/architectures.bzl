"""The GPU architectures that wheels are built for."""

load("//python:enginekiln/gpu/architectures.bzl", "SUPPORTED")

ARCHITECTURES = [arch for archs in SUPPORTED.values() for arch in archs]

# In a target's name, it stands for those that the flag `--archs` lists.
SEVERAL = "several"
CHOICES = ARCHITECTURES + [SEVERAL]

def as_manual(attributes):
    tags = attributes.get("tags") or []
    return attributes if "manual" in tags else attributes | {"tags": tags + ["manual"]}

def for_choice(attributes, choice):
    """Keeps the targets that need the flag out of `//...`."""
    return as_manual(attributes) if choice == SEVERAL else attributes

def canonical_arch(text):
    """Turns `sm_120`, `120` or `12.0` into `sm120`."""
    return "sm" + text.strip().lower().removeprefix("sm").removeprefix("_").replace(".", "")
