"""Facts about GPU architectures. Bazel, Nix and Python all read this file."""

# The architectures that always have Bazel targets, Nix packages and YuE2 kernels, oldest first. The
# command line takes any other too, if the base has code for it.
SUPPORTED = {
    "nvidia": ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "sm121"],
}

# The architectures that are only sold together with one kind of CPU.
REQUIRED_CPU = {"sm121": "aarch64", "sm87": "aarch64", "sm110": "aarch64"}
