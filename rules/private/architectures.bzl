"""The GPU architectures that wheels are built for."""

ARCHITECTURES = ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "sm121"]

def canonical_arch(text):
    """Turns `sm_120`, `120` or `12.0` into `sm120`."""
    return "sm" + text.strip().lower().removeprefix("sm").removeprefix("_").replace(".", "")
