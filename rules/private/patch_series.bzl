"""A folder of patches whose patch set is already known."""

load(":providers.bzl", "SeriesInfo")

def _patch_series_impl(ctx):
    folder = "%s/%s.d" % (ctx.label.workspace_root, ctx.label.name) if ctx.files.srcs else ""
    return [
        DefaultInfo(files = depset(ctx.files.srcs)),
        SeriesInfo(cmake = ctx.files.cmake, files = ctx.files.srcs, folder = folder, patch_set = ctx.attr.patch_set, shown_as = ctx.attr.shown_as),
    ]

patch_series = rule(
    implementation = _patch_series_impl,
    attrs = {
        "cmake": attr.label(),
        "patch_set": attr.string(mandatory = True),
        "shown_as": attr.string(mandatory = True),
        "srcs": attr.label_list(allow_files = True),
    },
)
