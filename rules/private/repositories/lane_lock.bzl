"""Finds a lane's lock for a CPU, as `Lane.lock_for` does."""

load("//rules/private:cpus.bzl", "DEFAULT_CPU")
load(":download.bzl", "abandon", "read_document")

def _release(lock):
    wheel = lock.get("source") or lock.get("wheel", {})
    return "%s==%s" % (wheel.get("name"), wheel.get("version"))

def _file(lane, cpu = None):
    return "third_party/lanes/%s%s.json" % (cpu + "/" if cpu else "", lane)

def has_lock(ctx, lane, cpu):
    """For a lane that `read_lock` has read."""
    first, later = [ctx.workspace_root.get_child(file) for file in [_file(lane), _file(lane, cpu)]]
    ctx.watch(later)
    return later.exists or read_document(ctx, first).get("cpu", DEFAULT_CPU) == cpu

def read_lock(ctx, lane, cpu):
    """Reads it.

    Args:
      ctx: The repository's context.
      lane: The lane's name.
      cpu: One of CPUS.

    Returns:
      Its path in the workspace and its fields, which are None after abandoning the repository.
    """
    first = read_document(ctx, ctx.workspace_root.get_child(_file(lane)))
    if not first or first.get("cpu", DEFAULT_CPU) == cpu:
        return _file(lane), first
    spec = lane if "source" in first or "indexes" in first else _release(first)
    file, fix = _file(lane, cpu), "`enginekiln pin %s %s --cpu %s`" % (lane, spec, cpu)
    if not has_lock(ctx, lane, cpu):
        return file, abandon(ctx, "the lane %s has no lock for %s. Add one with %s." % (lane, cpu, fix))
    lock = read_document(ctx, ctx.workspace_root.get_child(file))
    if lock and (lock.get("cpu", DEFAULT_CPU), _release(lock)) != (cpu, _release(first)):
        return file, abandon(ctx, "%s does not lock the lane's release for %s. Lock it anew with %s." % (file, cpu, fix))
    return file, lock
