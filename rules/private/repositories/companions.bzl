"""The runtime packages that a lane prunes or patches, built like its engine."""

load("//rules/private:architectures.bzl", "ARCHITECTURES")
load(":download.bzl", "abandon", "download", "read_document")
load(":series.bzl", "build_file", "series_target")

_RULES = {
    "engine_release.bzl": "engine_release",
    "engine_wheels.bzl": "wheels_of",
    "patch_series.bzl": "patch_series",
}

def _companions_repository_impl(ctx):
    lane = read_document(ctx, ctx.workspace_root.get_child(ctx.attr.lane))
    if not lane:
        return None
    runtime = {pin.get("name"): pin for pin in lane.get("runtime", [])}
    patches = ctx.workspace_root.get_child(ctx.attr.patches)
    ctx.watch(patches)
    entries = patches.readdir(watch = "yes") if patches.is_dir else []
    folders = [path.basename for path in entries if path.is_dir and not path.basename.startswith(".")]
    patched = {folder + "-python" if folder + "-python" in runtime else folder: folder for folder in folders}
    names = sorted({name: None for name in lane.get("pruned", []) + patched.keys()})
    for name in names:
        if name not in runtime:
            return abandon(ctx, "%s/%s names no package of the lane's runtime. Rename or remove it." % (ctx.attr.patches, name))
    if not download(ctx, [runtime[name] for name in names], ctx.attr.lane):
        return None
    text = ""
    for name in names:
        text += series_target(ctx, name + "_series", "%s/%s" % (ctx.attr.patches, patched.get(name, name)))[0]
        text += "engine_release(name = %r, wheel = %r)\n" % (name, runtime[name]["file"])
        text += "wheels_of(%r, %r, %r)\n" % (name, name, name + "_series")
    for arch in ARCHITECTURES:
        text += "filegroup(name = %r, srcs = %r)\n" % (arch, ["%s_wheel_%s" % (name, arch) for name in names])
    return build_file(ctx, _RULES, text)

companions_repository = repository_rule(
    implementation = _companions_repository_impl,
    attrs = {"lane": attr.string(mandatory = True), "patches": attr.string(mandatory = True)},
)
