"""A lane's upstream wheel and sdist."""

load(":download.bzl", "download", "read_document")
load(":series.bzl", "build_file")

def runtime_of(lane):
    """The lane's part of a target, as `Lane.target` has it."""
    cuda = [pin.get("version", "") for pin in lane.get("runtime", []) if pin.get("name") == "nvidia-cuda-runtime"]
    return {
        "cpu": lane.get("cpu", "x86_64"),
        "cuda": ".".join("".join(cuda).split(".")[:2]),
        "python": lane.get("python", ""),
    }

def _release_repository_impl(ctx):
    path = ctx.workspace_root.get_child(ctx.attr.lane)
    lane = read_document(ctx, path)
    if not lane:
        return
    wheel, sdist = lane.get("wheel", {}), lane.get("sdist")
    if not download(ctx, [wheel] + ([sdist] if sdist else []), ctx.attr.lane):
        return
    ctx.file("lane.json", ctx.read(path, watch = "yes"), legacy_utf8 = False, executable = False)
    needs = ["%s==%s" % (item.get("name"), item.get("version")) for item in lane.get("replaced", [])]
    build_file(ctx, {"engine_release.bzl": "engine_release"}, """
exports_files(["lane.json"])
engine_release(name = "release", wheel = %r, sdist = %r, needs = %r, runtime = %r)
filegroup(name = "sdist", srcs = glob(["*.tar.gz"]))
""" % (wheel["file"], sdist["file"] if sdist else None, needs, runtime_of(lane)))

release_repository = repository_rule(
    implementation = _release_repository_impl,
    attrs = {"lane": attr.string(mandatory = True)},
)
