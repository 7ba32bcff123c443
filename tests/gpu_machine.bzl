"""The action that looks at the GPU before its tests run."""

load("//rules/private:providers.bzl", "PythonInfo")
load("//rules/private:python.bzl", "PYTHON_ATTRS", "run_python")

def _gpu_machine_impl(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".txt")
    library = ctx.attr._enginekiln[PythonInfo]
    run_python(
        ctx,
        arguments = [ctx.file._script.path, ctx.attr.arch, out.path],
        roots = library.roots.to_list(),
        tools = [library.files],
        inputs = [ctx.file._script, ctx.file._local_gpus],
        outputs = [out],
        use_default_shell_env = True,
        mnemonic = "GpuMachine",
        progress_message = "Looking for the %s GPU" % ctx.attr.arch,
    )
    return [DefaultInfo(files = depset([out]))]

gpu_machine = rule(
    implementation = _gpu_machine_impl,
    doc = """Prints the GPU and its driver, and writes them to a file that each GPU test takes.

It needs no other action, so a build with no such GPU stops before its long compiles. And no test's
cached result stands for another GPU or driver of this machine.""",
    attrs = PYTHON_ATTRS | {
        "arch": attr.string(mandatory = True),
        "_enginekiln": attr.label(default = "//python:enginekiln"),
        "_local_gpus": attr.label(default = "@local_gpus//:gpus.txt", allow_single_file = True),
        "_script": attr.label(default = ":support/gpu_machine.py", allow_single_file = True),
    },
)
