"""The prebuilt modules of several architectures, where each has its own, in one wheel."""

load(":architectures.bzl", "ARCHITECTURES")
load(":archs_flag.bzl", "ARCH_ATTRS", "archs_of")
load(":providers.bzl", "PlanInfo")
load(":run_action.bzl", "ACTION_ATTRS", "run_action", "wheel_version")

def _joined_modules_impl(ctx):
    plan, archs = ctx.attr.plan[PlanInfo], archs_of(ctx)
    parts = [part for arch, part in zip(ARCHITECTURES, ctx.files.parts) if arch in archs.split(",")]
    name = ctx.attr.own_wheel.format(version = wheel_version(plan.upstream, archs, plan.patch_set))
    wheel = ctx.actions.declare_file("%s/%s" % (ctx.label.name, name))
    run_action(
        ctx,
        ["join_modules", wheel] + parts,
        inputs = parts,
        outputs = [wheel],
        mnemonic = "JoinModules",
        progress_message = "Compressing " + wheel.basename,
    )
    return [DefaultInfo(files = depset([wheel]))]

joined_modules = rule(
    implementation = _joined_modules_impl,
    attrs = ACTION_ATTRS | ARCH_ATTRS | {
        "own_wheel": attr.string(mandatory = True, doc = "As for prebuilt_modules."),
        "parts": attr.label_list(mandatory = True, doc = "The wheel of every architecture, in order."),
        "plan": attr.label(providers = [PlanInfo], mandatory = True),
    },
)
