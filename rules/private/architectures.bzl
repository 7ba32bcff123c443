"""The GPU architectures that wheels are built for."""

load("//python:enginekiln/gpu/architectures.bzl", "SUPPORTED")

ARCHITECTURES = [arch for archs in SUPPORTED.values() for arch in archs]

# In a target's name, this stands for the architectures that the flag `--archs` lists.
SEVERAL = "several"

def as_manual(attributes):
    """Adds the tag `manual`, which keeps a target out of `//...`."""
    tags = attributes.get("tags") or []
    return attributes if "manual" in tags else attributes | {"tags": tags + ["manual"]}

def canonical_arch(text):
    """Turns `sm_120`, `120` or `12.0` into `sm120`. AMD's names have only one form."""
    if text.strip().lower().startswith("gfx"):
        return text.strip().lower()
    return "sm" + text.strip().lower().removeprefix("sm").removeprefix("_").replace(".", "")

def extra_archs(repository_ctx):
    """Lists the architectures that the variable EXTRA_ARCHS adds to the usual ones.

    Args:
      repository_ctx: The context of a repository rule, which then depends on that variable.

    Returns:
      Their canonical names.
    """
    named = {canonical_arch(text): None for text in (repository_ctx.getenv("EXTRA_ARCHS") or "").split(",") if text.strip()}
    for arch in named:
        if not (arch.isalnum() and arch.lstrip("smgfx")[:1].isdigit()):
            fail("cannot read EXTRA_ARCHS. List architectures with commas between them, as in sm75,sm103")
    return [arch for arch in named if arch not in ARCHITECTURES]

def parse_arch(text):
    """Returns `canonical_arch(text)`, and fails unless that architecture is supported."""
    if canonical_arch(text) not in ARCHITECTURES:
        fail("unknown architecture '%s'. Choose one of: %s" % (text, " ".join(ARCHITECTURES)))
    return canonical_arch(text)
