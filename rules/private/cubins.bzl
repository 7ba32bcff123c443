"""The PTX that a wheel would leave to the driver, compiled in one action for each container."""

load(":archs_flag.bzl", "ARCH_ATTRS", "archs_of")
load(":declared.bzl", "declared")
load(":python.bzl", "PYTHON_ATTRS")

def _one_container(_os, _inputs):
    return {"cpu": 1, "memory": 2048}

def _compile(ctx, ptx, arch):
    cubin = ctx.actions.declare_file("%s/%s.%s" % (ctx.label.name, ptx.basename.removesuffix(".fatbin"), arch))
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = [ctx.actions.args().add_all(["-sSBP", ctx.file._compiler, ptx, arch, ctx.files._tools[0].dirname, cubin])],
        inputs = [ptx],
        tools = ctx.files._python_files + ctx.files._compiler + ctx.files._tools,
        outputs = [cubin],
        mnemonic = "CompilePtx",
        progress_message = "Compiling PTX for " + arch,
        resource_set = _one_container,
    )
    return cubin

def _cubins_impl(ctx):
    return [DefaultInfo(files = depset([
        _compile(ctx, ptx.files.to_list()[0], arch)
        for ptx, wanted in ctx.attr.ptx.items()
        for arch in archs_of(ctx).split(",")
        if arch in wanted.split(",")
    ]))]

cubins = rule(
    implementation = _cubins_impl,
    attrs = PYTHON_ATTRS | ARCH_ATTRS | {
        "ptx": attr.label_keyed_string_dict(allow_files = True, doc = "Each container, and the architectures that have nothing else."),
        "_compiler": attr.label(default = "//python:enginekiln/steps/ptx_compiler.py", allow_single_file = True),
        "_tools": attr.label(default = declared("@enginekiln_ptx//:programs")),
    },
)
