"""The GPU architectures that enginekiln builds for. Bazel and Python both read this file."""

# By vendor, oldest first.
SUPPORTED = {
    "nvidia": ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "sm121"],
}

# The architectures that are only sold together with one kind of CPU.
REQUIRED_CPU = {"sm121": "aarch64"}
