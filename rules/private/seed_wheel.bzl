"""A wheel with what an engine would work out at a first start."""

load(":providers.bzl", "ReleaseInfo")
load(":run_action.bzl", "ACTION_ATTRS", "holds_a_library", "run_action")

def _seed_wheel_impl(ctx):
    upstream = ctx.attr.release[ReleaseInfo].wheel
    index = ctx.actions.declare_file(ctx.label.name + "/index.json")
    wheels = [upstream] + [file for file in ctx.files.runtime if file.extension == "whl"]
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = [ctx.actions.args().add_all(["-sSBP", "-Wignore", ctx.file.collector, ctx.file._unpacking, index] + wheels)],
        inputs = wheels,
        tools = ctx.files._python_files + ctx.files.collector + ctx.files._unpacking,
        outputs = [index],
        mnemonic = "InspectModels",
        progress_message = "Inspecting the models of " + upstream.basename,
        resource_set = holds_a_library,
        # An executor would need the whole runtime.
        execution_requirements = {"no-remote-exec": ""},
    )
    wheel = ctx.actions.declare_file("%s/%s" % (ctx.label.name, ctx.attr.wheel))
    run_action(
        ctx,
        ["pack_seed", ctx.attr.installer, index, wheel],
        inputs = [index],
        outputs = [wheel],
        mnemonic = "PackSeed",
        progress_message = "Compressing " + wheel.basename,
    )
    return [DefaultInfo(files = depset([wheel]))]

seed_wheel = rule(
    implementation = _seed_wheel_impl,
    attrs = ACTION_ATTRS | {
        "release": attr.label(providers = [ReleaseInfo], mandatory = True),
        "runtime": attr.label(allow_files = True, mandatory = True),
        "wheel": attr.string(mandatory = True, doc = "Its file's name."),
        "collector": attr.label(allow_single_file = [".py"], mandatory = True),
        "installer": attr.string(mandatory = True, doc = "As in enginekiln.engines.engine.Seed."),
        "_unpacking": attr.label(default = "//python:enginekiln/fetch/unpacking.py", allow_single_file = True),
    },
)
