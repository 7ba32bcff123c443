"""Wheels of a lane's runtime, as files."""

load(":download.bzl", "download", "read_document")

def _pinned_wheels_impl(ctx):
    lane = read_document(ctx, ctx.attr.lane)
    if not lane:
        return
    pins = [pin for pin in lane["runtime"] if not ctx.attr.only or pin["name"] in ctx.attr.only]
    if download(ctx, pins, ctx.attr.lane):
        files = [pin["file"] for pin in pins]
        ctx.file("BUILD.bazel", "filegroup(name = 'wheels', srcs = %r, visibility = ['//visibility:public'])" % files)

pinned_wheels = repository_rule(
    implementation = _pinned_wheels_impl,
    attrs = {
        "lane": attr.label(mandatory = True),
        "only": attr.string_list(doc = "The packages to take; by default, all."),
    },
)
