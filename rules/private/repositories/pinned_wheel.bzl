"""One wheel of a lane's runtime, as a file."""

load(":download.bzl", "download", "read_document")

def _pinned_wheel_impl(ctx):
    lane = read_document(ctx, ctx.attr.lane)
    pins = [pin for pin in lane["runtime"] if pin["name"] == ctx.attr.package] if lane else []
    if pins and download(ctx, pins, ctx.attr.lane):
        ctx.file("BUILD.bazel", "filegroup(name = 'wheel', srcs = [%r], visibility = ['//visibility:public'])" % pins[0]["file"])

pinned_wheel = repository_rule(
    implementation = _pinned_wheel_impl,
    attrs = {"lane": attr.label(mandatory = True), "package": attr.string(mandatory = True)},
)
