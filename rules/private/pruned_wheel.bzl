"""Upstream's wheel with one architecture's GPU code, and no patches."""

load(":archs_flag.bzl", "ARCH_ATTRS", "archs_of")
load(":providers.bzl", "PlanInfo")
load(":run_action.bzl", "ACTION_ATTRS", "audit", "declare_wheel", "holds_a_library", "run_action", "target_text")

def _pruned_wheel_impl(ctx):
    # Its actions take nothing of the series, so no edit repeats them.
    plan = ctx.attr.plan[PlanInfo]
    upstream, target = plan.upstream, target_text(plan.target, archs_of(ctx))
    wheel = declare_wheel(ctx, upstream, "stock")
    run_action(
        ctx,
        ["prune", upstream, target, wheel.dirname, " ".join(plan.needs)] + ctx.files.cubins,
        inputs = [upstream] + ctx.files.cubins,
        outputs = [wheel],
        mnemonic = "PruneWheel",
        progress_message = "Pruning %s for %s" % (upstream.basename, archs_of(ctx)),
        resource_set = holds_a_library,
    )
    return [
        DefaultInfo(files = depset([wheel])),
        audit(ctx, wheel, upstream, target, resource_set = holds_a_library),
    ]

pruned_wheel = rule(
    implementation = _pruned_wheel_impl,
    attrs = ACTION_ATTRS | ARCH_ATTRS | {
        "cubins": attr.label_list(doc = "To put in the place of PTX."),
        "plan": attr.label(providers = [PlanInfo], mandatory = True),
    },
)
