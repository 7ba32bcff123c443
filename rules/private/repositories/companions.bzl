"""The runtime packages that a lane prunes, patches or prebuilds modules for."""

load("//rules/private:architectures.bzl", "ARCHITECTURES")
load("//rules/private:cpus.bzl", "host_cpu", "lane_prefix")
load(":download.bzl", "abandon", "download", "try_python", "watch_python")
load(":lane_lock.bzl", "has_lock", "read_lock")
load(":release.bzl", "runtime_of")
load(":series.bzl", "build_file", "series_target")

_RULES = {
    "engine_release.bzl": "engine_release",
    "engine_wheels.bzl": "wheels_of",
    "patch_series.bzl": "patch_series",
    "prebuilt_modules.bzl": "prebuilt_modules",
    "seed_wheel.bzl": "seed_wheel",
    "wheel_plan.bzl": "wheel_plan",
}

def _modules_targets(package, by_arch):
    text = ""
    for arch, fields in by_arch.items():
        fields = fields | {"arch": arch, "name": "%s_modules_%s" % (package, arch), "plan": package + "_overlay", "tools": [":tools"]}
        text += "prebuilt_modules(%s)\n" % ", ".join(["%s = %r" % field for field in fields.items()])
    return text

def _companions_repository_impl(ctx):
    file, lane = read_lock(ctx, ctx.attr.lane, ctx.attr.cpu)
    if not lane:
        return None
    runtime = {pin.get("name"): pin for pin in lane.get("runtime", [])}
    patches = ctx.workspace_root.get_child(ctx.attr.patches)
    ctx.watch(patches)
    entries = patches.readdir(watch = "yes") if patches.is_dir else []
    folders = [path.basename for path in entries if path.is_dir and not path.basename.startswith(".")]
    patched = {folder + "-python" if folder + "-python" in runtime else folder: folder for folder in folders}
    watch_python(ctx)
    answer = try_python(ctx, ["-m", "enginekiln.build.prebuilt.choice", ctx.workspace_root.get_child(file)])
    if answer.return_code:
        return abandon(ctx, answer.stderr.strip().removeprefix("error: "))
    tools, modules, seed = json.decode(answer.stdout)
    names = sorted({name: None for name in lane.get("pruned", []) + patched.keys() + [n for n in modules if n in runtime]})
    for name in names:
        if name not in runtime:
            return abandon(ctx, "%s/%s names no package of the lane's runtime. Rename or remove it." % (ctx.attr.patches, name))
    if not download(ctx, [runtime[name] for name in names + tools], file):
        return None
    text = "filegroup(name = 'tools', srcs = %r)\n" % ([runtime[tool]["file"] for tool in tools] + ["@enginekiln_ninja//:files"])
    for name in names:
        text += series_target(ctx, name + "_series", "%s/%s" % (ctx.attr.patches, patched.get(name, name)))[0]
        text += "engine_release(name = %r, wheel = %r, runtime = %r)\n" % (name, runtime[name]["file"], runtime_of(lane))
        text += "wheels_of(%r, %r, %r, %r, modules = %r)\n" % (name, name, name + "_series", ctx.attr.cpu, name + "_modules_" if name in modules else None)
    prefix = lane_prefix(ctx.attr.lane, ctx.attr.cpu)
    release, series = ["@%s_%s//:%s" % (prefix, part, part) for part in ["release", "series"]]
    if ctx.attr.cpu != host_cpu(ctx):
        # Collecting runs the engine, and the answers hold for any CPU.
        runnable = ["@%s_companions//:bundled" % lane_prefix(ctx.attr.lane, host_cpu(ctx))]
        text += "filegroup(name = 'bundled', srcs = %r)\n" % (runnable if has_lock(ctx, ctx.attr.lane, host_cpu(ctx)) else [])
    elif seed:
        collector, installer, wheel = seed
        collector = str(Label("//python:enginekiln/engines/embedded/%s.py" % collector))
        text += "seed_wheel(name = 'bundled', collector = %r, installer = %r, release = %r, runtime = '@%s_wheels//:files', wheel = %r)\n" % (collector, installer, release, prefix, wheel)
    else:
        text += "filegroup(name = 'bundled')\n"
    outputs = [name + "_wheel_" for name in names]
    for name, by_arch in modules.items():
        text += _modules_targets(name, by_arch)
        if name not in runtime:  # The engine's own.
            text += "wheel_plan(name = %r, release = %r, series = %r)\n" % (name + "_overlay", release, series)
            outputs.append(name + "_modules_")
    for arch in ARCHITECTURES:
        text += "filegroup(name = %r, srcs = %r)\n" % (arch, [prefix + arch for prefix in outputs])
    return build_file(ctx, _RULES, text)

companions_repository = repository_rule(
    implementation = _companions_repository_impl,
    attrs = {
        "cpu": attr.string(mandatory = True),
        "lane": attr.string(mandatory = True),
        "patches": attr.string(mandatory = True),
    },
)
