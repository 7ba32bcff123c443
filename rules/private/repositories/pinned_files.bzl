"""The repository rule that downloads the files of a lock or of a lane, and leaves them packed."""

load(":download.bzl", "download", "lock_for", "read_document")

_BUILD = """\
package(default_visibility = ["//visibility:public"])

exports_files({files})

filegroup(name = "files", srcs = {files})
"""

def _pinned_files_impl(ctx):
    lock = lock_for(ctx, ctx.attr.lock)
    fields = lock and read_document(ctx, lock)
    if not fields:
        return
    listed = [fields[ctx.attr.field]] if ctx.attr.field else fields.get("runtime", fields.get("packages"))
    pins = [pin for pin in listed if not ctx.attr.only or pin["name"] in ctx.attr.only]
    if download(ctx, pins, lock):
        ctx.file("BUILD.bazel", _BUILD.format(files = [pin["file"] for pin in pins]))

pinned_files = repository_rule(
    implementation = _pinned_files_impl,
    attrs = {
        "field": attr.string(doc = "For a lane: `wheel` or `sdist`, to take that file alone."),
        "lock": attr.label(mandatory = True),
        "only": attr.string_list(doc = "The packages to take; by default, all."),
    },
)
