"""A pruned wheel with a series' changes laid over it."""

load(":archs_flag.bzl", "ARCH_ATTRS", "archs_of")
load(":engine_extension.bzl", "link_extension")
load(":providers.bzl", "ExtensionsInfo", "FlagInfo", "ModulesInfo", "PlanInfo")
load(":run_action.bzl", "ACTION_ATTRS", "audit", "declare_wheel", "run_action", "target_text")

def _patched_wheel_impl(ctx):
    plan = ctx.attr.plan[PlanInfo]
    target = target_text(plan.target, archs_of(ctx))
    extensions = [each for group in ctx.attr.extensions for each in group[ExtensionsInfo].extensions]
    compiled = [link_extension(ctx, each, ctx.file.pruned, target) for each in extensions] + ctx.files.modules

    # The same patches then give other bytes, so pip must see another version.
    suffix = ".compiled" if extensions and ctx.attr._compiles_all[FlagInfo].value else ""
    suffix += ctx.attr.modules[ModulesInfo].suffix if ctx.attr.modules else ""
    suffix += ".cubins" if ctx.attr.has_cubins else ""
    wheel = declare_wheel(ctx, plan.upstream, plan.patch_set + suffix)
    run_action(
        ctx,
        ["assemble", ctx.file.pruned, plan.overlay, suffix, wheel.dirname] + compiled,
        inputs = [ctx.file.pruned, plan.overlay] + compiled,
        outputs = [wheel],
        mnemonic = "AssembleWheel",
        progress_message = "Assembling " + wheel.basename,
    )
    return [DefaultInfo(files = depset([wheel])), audit(ctx, wheel, ctx.file.pruned, target)]

patched_wheel = rule(
    implementation = _patched_wheel_impl,
    attrs = ACTION_ATTRS | ARCH_ATTRS | {
        "extensions": attr.label_list(providers = [ExtensionsInfo]),
        "has_cubins": attr.bool(doc = "Whether the PTX of `pruned` was compiled."),
        "modules": attr.label(providers = [ModulesInfo]),
        "plan": attr.label(providers = [PlanInfo], mandatory = True),
        "pruned": attr.label(allow_single_file = [".whl"], mandatory = True),
        "_compiles_all": attr.label(default = "//rules:compile_extensions"),
    },
)
