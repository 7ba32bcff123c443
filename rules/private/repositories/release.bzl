"""A lane's upstream wheel and sdist."""

load("//rules/private:cpus.bzl", "DEFAULT_CPU")
load(":download.bzl", "abandon", "download", "try_python", "watch_python")
load(":lane_lock.bzl", "read_lock")
load(":series.bzl", "build_file")

_CUDA_RUNTIMES = ["nvidia-cuda-runtime-cu11", "nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime"]

def runtime_of(lane):
    """The lane's part of a target, as `Lane.target` has it."""
    cuda = [pin.get("version", "") for name in _CUDA_RUNTIMES for pin in lane.get("runtime", []) if pin.get("name") == name][:1]
    return {
        "cpu": lane.get("cpu", DEFAULT_CPU),
        "cuda": ".".join("".join(cuda).split(".")[:2]),
        "python": lane.get("python", ""),
    }

def ask_python(ctx, arguments):
    """What a module prints as JSON, or None after abandoning the repository."""
    watch_python(ctx)
    answer = try_python(ctx, ["-m"] + arguments)
    return abandon(ctx, answer.stderr.strip().removeprefix("error: ")) if answer.return_code else json.decode(answer.stdout)

def call(rule, attributes):
    """A target, as BUILD text."""
    return "%s(%s)\n" % (rule, ", ".join(["%s = %r" % attribute for attribute in attributes.items()]))

def _release_repository_impl(ctx):
    file, lane = read_lock(ctx, ctx.attr.lane, ctx.attr.cpu)
    if not lane:
        return
    pins = {"wheel": lane.get("wheel", {})} | {key: lane[key] for key in ["sdist", "source"] if lane.get(key)}
    if not download(ctx, pins.values(), file):
        return
    path = ctx.workspace_root.get_child(file)
    described = ask_python(ctx, ["enginekiln.bazel.actions", "describe_lane", path]) if "packages" in lane or "source" in pins else [{}]
    if not described:
        return
    ctx.file("lane.json", ctx.read(path, watch = "yes"), legacy_utf8 = False, executable = False)
    attributes = described[0] | {key: pin["file"] for key, pin in pins.items()} | {
        "name": "release",
        "needs": ["%s==%s" % (item.get("name"), item.get("version")) for item in lane.get("replaced", [])],
        "runtime": runtime_of(lane),
        "version": pins.get("source", {}).get("version"),
    }
    build_file(ctx, {"engine_release.bzl": "engine_release"}, call("engine_release", attributes) + """
exports_files(["lane.json"])
filegroup(name = "sdist", srcs = glob(["*.tar.gz"]))
""")

release_repository = repository_rule(
    implementation = _release_repository_impl,
    attrs = {"cpu": attr.string(mandatory = True), "lane": attr.string(mandatory = True)},
)
