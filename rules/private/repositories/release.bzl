"""A lane's upstream wheel and sdist."""

load("//rules/private:cpus.bzl", "DEFAULT_CPU")
load(":download.bzl", "download")
load(":lane_lock.bzl", "read_lock")
load(":series.bzl", "build_file")

def runtime_of(lane):
    """The lane's part of a target, as `Lane.target` has it."""
    cuda = [pin.get("version", "") for pin in lane.get("runtime", []) if pin.get("name") == "nvidia-cuda-runtime"]
    return {
        "cpu": lane.get("cpu", DEFAULT_CPU),
        "cuda": ".".join("".join(cuda).split(".")[:2]),
        "python": lane.get("python", ""),
    }

def _release_repository_impl(ctx):
    file, lane = read_lock(ctx, ctx.attr.lane, ctx.attr.cpu)
    if not lane:
        return
    wheel, sdist = lane.get("wheel", {}), lane.get("sdist")
    if not download(ctx, [wheel] + ([sdist] if sdist else []), file):
        return
    ctx.file("lane.json", ctx.read(ctx.workspace_root.get_child(file), watch = "yes"), legacy_utf8 = False, executable = False)
    needs = ["%s==%s" % (item.get("name"), item.get("version")) for item in lane.get("replaced", [])]
    build_file(ctx, {"engine_release.bzl": "engine_release"}, """
exports_files(["lane.json"])
engine_release(name = "release", wheel = %r, sdist = %r, needs = %r, runtime = %r)
filegroup(name = "sdist", srcs = glob(["*.tar.gz"]))
""" % (wheel["file"], sdist["file"] if sdist else None, needs, runtime_of(lane)))

release_repository = repository_rule(
    implementation = _release_repository_impl,
    attrs = {"cpu": attr.string(mandatory = True), "lane": attr.string(mandatory = True)},
)
