"""The CPUs that wheels are built for, as in enginekiln.lanes.platforms."""

load("//python:enginekiln/gpu/architectures.bzl", "REQUIRED_CPU")
load(":architectures.bzl", "as_manual")

# That of every target, and every lock, which names none.
DEFAULT_CPU = "x86_64"
CPUS = [DEFAULT_CPU, "aarch64"]

def host_cpu(repository_ctx):
    return repository_ctx.os.arch if repository_ctx.os.arch in CPUS else DEFAULT_CPU

def cpu_suffix(cpu):
    """Ends the name of a target or of a toolchain's repository."""
    return "" if cpu == DEFAULT_CPU else "_" + cpu

def lock_label(name, cpu):
    """That of a toolchain's lock for a CPU."""
    return Label("//third_party:toolchains/%s%s.json" % ("" if cpu == DEFAULT_CPU else cpu + "/", name))

def triple(cpu):
    return cpu + "-conda-linux-gnu"

def lane_prefix(lane, cpu):
    """Starts the names of a lane's repositories. No lane has a dot in its own name."""
    return lane if cpu == DEFAULT_CPU else "%s.%s" % (lane, cpu)

def for_cpu(attributes, cpu):
    """Keeps the other CPUs' targets out of `//...`, as a lane need not have their locks."""
    return attributes if cpu == DEFAULT_CPU else as_manual(attributes)

def warning(stem, arch, cpu):
    """For `deprecation`, the one warning that Bazel repeats for a cached target."""
    own = REQUIRED_CPU.get(arch, cpu)
    text = "it is for %s, and every %s machine has an %s CPU. Build :%s%s" % (cpu, arch, own, stem, cpu_suffix(own))
    return {} if own == cpu else {"deprecation": text}
