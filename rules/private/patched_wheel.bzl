"""A pruned wheel with a series' changes laid over it."""

load(":archs_flag.bzl", "ARCH_ATTRS", "archs_of")
load(":cpus.bzl", "CPUS")
load(":cuda_arch.bzl", "for_arch")
load(":providers.bzl", "FlagInfo", "ModulesInfo", "PlanInfo")
load(":run_action.bzl", "ACTION_ATTRS", "audit", "declare_wheel", "run_action", "target_text")

def _patched_wheel_impl(ctx):
    plan = ctx.attr.plan[PlanInfo]
    compiled = ctx.files.extensions + ctx.files.modules

    # The same patches then give other bytes, so pip must see another version.
    suffix = ".compiled" if ctx.files.extensions and ctx.attr._compiles_all[FlagInfo].value else ""
    suffix += ctx.attr.modules[ModulesInfo].suffix if ctx.attr.modules else ""
    wheel = declare_wheel(ctx, plan.upstream, plan.patch_set + suffix)
    run_action(
        ctx,
        ["assemble", ctx.file.pruned, plan.overlay, suffix, wheel.dirname] + compiled,
        inputs = [ctx.file.pruned, plan.overlay] + compiled,
        outputs = [wheel],
        mnemonic = "AssembleWheel",
        progress_message = "Assembling " + wheel.basename,
    )
    return [DefaultInfo(files = depset([wheel])), audit(ctx, wheel, ctx.file.pruned, target_text(plan.target, archs_of(ctx)))]

patched_wheel = rule(
    implementation = _patched_wheel_impl,
    attrs = ACTION_ATTRS | ARCH_ATTRS | {
        "cpu": attr.string(values = CPUS, mandatory = True),
        "extensions": attr.label_list(cfg = for_arch, doc = "Compiled, to replace upstream's."),
        "modules": attr.label(providers = [ModulesInfo]),
        "plan": attr.label(providers = [PlanInfo], mandatory = True),
        "pruned": attr.label(allow_single_file = [".whl"], mandatory = True),
        "_compiles_all": attr.label(default = "//rules:compile_extensions"),
    },
)
