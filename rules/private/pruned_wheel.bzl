"""Upstream's wheel with one architecture's GPU code, and no patches."""

load(":architectures.bzl", "ARCHITECTURES")
load(":providers.bzl", "ReleaseInfo")
load(":run_action.bzl", "ACTION_ATTRS", "audit", "declare_wheel", "holds_a_library", "run_action")

def _pruned_wheel_impl(ctx):
    upstream = ctx.attr.release[ReleaseInfo].wheel
    wheel = declare_wheel(ctx, upstream, "stock")
    run_action(
        ctx,
        ["prune", upstream, ctx.attr.arch, wheel.dirname] + ctx.attr.release[ReleaseInfo].needs,
        inputs = [upstream],
        outputs = [wheel],
        mnemonic = "PruneWheel",
        progress_message = "Pruning %s for %s" % (upstream.basename, ctx.attr.arch),
        resource_set = holds_a_library,
    )
    return [
        DefaultInfo(files = depset([wheel])),
        audit(ctx, wheel, upstream, resource_set = holds_a_library),
    ]

pruned_wheel = rule(
    implementation = _pruned_wheel_impl,
    attrs = ACTION_ATTRS | {
        "arch": attr.string(values = ARCHITECTURES, mandatory = True),
        "release": attr.label(providers = [ReleaseInfo], mandatory = True),
    },
)
