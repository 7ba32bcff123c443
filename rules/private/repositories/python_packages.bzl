"""The repository rule that unpacks pinned wheels as one python_library."""

load(":download.bzl", "download", "lock_for", "read_document", "run_python")

_BUILD = """\
load({rules}, "python_library")

package(default_visibility = ["//visibility:public"])

python_library(
    name = "packages",
    srcs = glob(["site/**"], exclude = ["**/*:*"] + {exclude}),
    root = "site",
)
"""

def _python_packages_impl(ctx):
    script = ctx.path(Label("//python:enginekiln/fetch/unpacking.py"))
    run_python(ctx, ["-c", ""])  # Fetches Python first, so that this rule restarts early.
    lock = lock_for(ctx, ctx.attr.lock, ctx.attr.cpu)
    fields = lock and read_document(ctx, lock)
    if not fields:
        return
    pins = [pin for pin in fields.get("runtime", fields.get("packages")) if "subdir" not in pin]
    pins = [pin for pin in pins if pin["name"] not in ctx.attr.without]
    pins = [pin for pin in pins if not ctx.attr.only or pin["name"] in ctx.attr.only]
    if not download(ctx, pins, lock, "wheels"):
        return
    ctx.report_progress("Unpacking %d wheels" % len(pins))
    run_python(ctx, [script, "wheels", "site"] + ctx.attr.prefixes)
    ctx.delete("wheels")
    rules = repr(str(Label("//rules/private:python.bzl")))
    ctx.file("BUILD.bazel", _BUILD.format(rules = rules, exclude = ctx.attr.exclude) + ctx.attr.extra_build)

python_packages = repository_rule(
    implementation = _python_packages_impl,
    attrs = {
        "cpu": attr.string(doc = "That of a toolchain's files; by default, this machine's."),
        "exclude": attr.string_list(doc = "Globs of files that nothing reads."),
        "extra_build": attr.string(doc = "More targets."),
        "lock": attr.label(mandatory = True, doc = "A lock, or a lane for its runtime."),
        "only": attr.string_list(doc = "The packages to take; by default, all."),
        "prefixes": attr.string_list(doc = "The members to unpack; by default, all."),
        "without": attr.string_list(doc = "Packages to leave out."),
    },
)
