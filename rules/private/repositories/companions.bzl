"""The runtime packages that a lane prunes, patches or prebuilds modules for."""

load("//rules/private:architectures.bzl", "ARCHITECTURES", "CHOICES", "SEVERAL")
load("//rules/private:cpus.bzl", "host_cpu", "lane_prefix")
load(":download.bzl", "download")
load(":lane_lock.bzl", "has_lock", "read_lock")
load(":release.bzl", "ask_python", "call", "runtime_of")
load(":series.bzl", "build_file", "series_target")

_RULES = {
    "engine_release.bzl": "engine_release",
    "engine_wheels.bzl": "wheels_of",
    "joined_modules.bzl": "joined_modules",
    "patch_series.bzl": "patch_series",
    "prebuilt_modules.bzl": "prebuilt_modules",
    "runtime_layers.bzl": "runtime_layers",
    "seed_wheel.bzl": "seed_wheel",
    "wheel_plan.bzl": "wheel_plan",
}

def _modules_targets(package, by_arch):
    text = ""
    for arch, fields in by_arch.items():
        common = {"arch": arch, "name": "%s_modules_%s" % (package, arch), "plan": package + "_overlay"}
        if arch == SEVERAL and fields["own_wheel"]:
            parts = ["%s_modules_%s" % (package, one) for one in ARCHITECTURES]
            text += call("joined_modules", common | {"own_wheel": fields["own_wheel"], "parts": parts})
        else:
            text += call("prebuilt_modules", fields | common | {"tools": [":tools"]})
    return text

def _companions_repository_impl(ctx):
    file, lane = read_lock(ctx, ctx.attr.lane, ctx.attr.cpu)
    if not lane:
        return None
    runtime = {pin.get("name"): pin for pin in lane.get("runtime", [])}
    patches = ctx.workspace_root.get_child(ctx.attr.patches)
    ctx.watch(patches)
    for path in patches.readdir(watch = "yes") if patches.is_dir else []:
        if path.is_dir or path.basename == "series":  # They decide which folders hold a series.
            ctx.watch(path.get_child("series") if path.is_dir else path)
    lock = ctx.workspace_root.get_child(file)
    described = ask_python(ctx, ["enginekiln.bazel.actions", "describe_lane", lock, patches])
    prebuilt = described and ask_python(ctx, ["enginekiln.steps.prebuilt.choice", lock])
    if not prebuilt:
        return None
    (chosen, patched), (tools, modules, seed), loosened = described, prebuilt, lane.get("loosened", [])
    names = sorted({name: None for name in lane.get("pruned", []) + loosened + patched.keys() + [n for n in modules if n in runtime]})
    if not download(ctx, [runtime[name] for name in names + tools], file):
        return None
    text = "filegroup(name = 'tools', srcs = %r)\n" % ([runtime[tool]["file"] for tool in tools] + ["@enginekiln_ninja//:files"])
    prefix = lane_prefix(ctx.attr.lane, ctx.attr.cpu)
    for name in names:
        text += series_target(ctx, name + "_series", "%s/%s" % (ctx.attr.patches, patched.get(name, name)))[0]
        pinned = {"name": name, "runtime": runtime_of(lane), "wheel": runtime[name]["file"]}
        text += call("engine_release", pinned | (chosen if name in loosened else {}))
        cubins = "@%s_ptx//:%s_" % (prefix, name) if name in lane.get("pruned", []) else None
        text += "wheels_of(%r, %r, %r, %r, %r, modules = %r)\n" % (name, name, name + "_series", ctx.attr.cpu, cubins, name + "_modules_" if name in modules else None)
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
    for arch in CHOICES:
        text += "filegroup(name = %r, srcs = %r)\n" % (arch, [prefix + arch for prefix in outputs])
        text += "filegroup(name = 'pruned_%s', srcs = %r)\n" % (arch, ["%s_pruned_%s" % (name, arch) for name in names])
    text += call("runtime_layers", {
        "built": names,
        "lane": "@%s_release//:lane.json" % prefix,
        "name": "runtime_layers",
        "origin": lane["wheel"].get("origin", ""),
        "runtime": "@%s_wheels//:files" % prefix,
    })
    return build_file(ctx, _RULES, text)

companions_repository = repository_rule(
    implementation = _companions_repository_impl,
    attrs = {
        "cpu": attr.string(mandatory = True),
        "lane": attr.string(mandatory = True),
        "patches": attr.string(mandatory = True),
    },
)
