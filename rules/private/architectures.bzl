"""The GPU architectures that wheels are built for."""

ARCHITECTURES = ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "sm121"]
