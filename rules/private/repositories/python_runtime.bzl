"""The repository rule for the pinned Python, which runs every action and test."""

load(":download.bzl", "unpack_conda")

_BUILD = """\
package(default_visibility = ["//visibility:public"])

exports_files(["bin/python3.12"])

filegroup(
    name = "runtime",
    srcs = ["bin/python3.12", "lib/python312.zip"] + glob(["lib/*.so.*", "lib/python3.12/lib-dynload/*.so"]),
)

filegroup(name = "headers", srcs = glob(["include/python3.12/**"]))
"""

def _python_runtime_impl(ctx):
    script = ctx.path(Label(":pack_stdlib.py"))
    if not unpack_conda(ctx, ctx.attr.lock):
        return
    result = ctx.execute(["bin/python3.12", "-sSBP", script], environment = {"PYTHONHASHSEED": "0", "PYTHONHOME": "", "PYTHONPATH": ""})
    if result.return_code:
        fail("The pinned Python does not start on this machine: " + result.stderr)
    ctx.file("BUILD.bazel", _BUILD)

python_runtime = repository_rule(
    implementation = _python_runtime_impl,
    attrs = {"lock": attr.label(mandatory = True)},
)
