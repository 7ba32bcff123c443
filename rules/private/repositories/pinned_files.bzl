"""The files of a lock, or of a lane's runtime, as they are."""

load(":download.bzl", "download", "lock_for", "read_document")

_BUILD = """\
package(default_visibility = ["//visibility:public"])

exports_files({files})

filegroup(name = "files", srcs = {files})
"""

def _pinned_files_impl(ctx):
    lock = lock_for(ctx, ctx.attr.lock, ctx.attr.cpu)
    fields = lock and read_document(ctx, lock)
    if not fields:
        return
    pins = [pin for pin in fields.get("runtime", fields.get("packages")) if not ctx.attr.only or pin["name"] in ctx.attr.only]
    if download(ctx, pins, lock):
        ctx.file("BUILD.bazel", _BUILD.format(files = [pin["file"] for pin in pins]))

pinned_files = repository_rule(
    implementation = _pinned_files_impl,
    attrs = {
        "cpu": attr.string(doc = "For a toolchain's lock; by default, this machine's."),
        "lock": attr.label(mandatory = True),
        "only": attr.string_list(doc = "The packages to take; by default, all."),
    },
)
