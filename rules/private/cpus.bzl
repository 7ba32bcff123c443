"""The CPUs that wheels are built for, as in enginekiln.lanes.platforms."""

load("//python:enginekiln/gpu/architectures.bzl", "REQUIRED_CPU")
load(":architectures.bzl", "as_manual")

# A target or a lock that names no CPU is for this one.
DEFAULT_CPU = "x86_64"
CPUS = [DEFAULT_CPU, "aarch64"]

def host_cpu(repository_ctx):
    """Returns this machine's CPU."""
    return repository_ctx.os.arch if repository_ctx.os.arch in CPUS else DEFAULT_CPU

def cpu_suffix(cpu):
    """Returns the ending of a target's name, or of a toolchain repository's, for a CPU."""
    return "" if cpu == DEFAULT_CPU else "_" + cpu

def triple(cpu):
    """Returns the prefix of the pinned GCC's programs for a CPU."""
    return cpu + "-conda-linux-gnu"

def for_cpu(attributes, cpu):
    """Keeps the other CPUs' targets out of `//...`, as a lane need not have their locks."""
    return attributes if cpu == DEFAULT_CPU else as_manual(attributes)

def warning(stem, arch, cpu):
    """Warns of a GPU with the wrong CPU. `deprecation` is the one warning that a cached target repeats."""
    own = REQUIRED_CPU.get(arch, cpu)
    text = "it is for %s, and every %s machine has an %s CPU. Build :%s%s" % (cpu, arch, own, stem, cpu_suffix(own))
    return {} if own == cpu else {"deprecation": text}
