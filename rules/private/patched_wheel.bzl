"""A pruned wheel with a series' changes laid over it."""

load(":architectures.bzl", "ARCHITECTURES")
load(":providers.bzl", "ReleaseInfo", "SeriesInfo")
load(":run_action.bzl", "ACTION_ATTRS", "audit", "declare_wheel", "run_action")

def _patched_wheel_impl(ctx):
    overlay = ctx.attr.overlay
    wheel = declare_wheel(ctx, overlay[ReleaseInfo].wheel, overlay[SeriesInfo].patch_set)
    run_action(
        ctx,
        ["assemble", ctx.file.pruned, ctx.file.overlay, wheel.dirname],
        inputs = [ctx.file.pruned, ctx.file.overlay],
        outputs = [wheel],
        mnemonic = "AssembleWheel",
        progress_message = "Assembling " + wheel.basename,
    )
    return [DefaultInfo(files = depset([wheel])), audit(ctx, wheel, ctx.file.pruned)]

patched_wheel = rule(
    implementation = _patched_wheel_impl,
    attrs = ACTION_ATTRS | {
        "arch": attr.string(values = ARCHITECTURES, mandatory = True),
        "overlay": attr.label(allow_single_file = True, providers = [ReleaseInfo, SeriesInfo], mandatory = True),
        "pruned": attr.label(allow_single_file = [".whl"], mandatory = True),
    },
)
