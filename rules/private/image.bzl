"""An OCI layout. Each wheel's base and its changes are actions of their own."""

load(":archs_flag.bzl", "ARCH_ATTRS", "archs_of")
load(":providers.bzl", "PlanInfo")
load(":run_action.bzl", "ACTION_ATTRS", "IN_PLACE", "holds_a_library", "run_action", "target_text")

def _distribution(wheel):
    return wheel.basename.partition("-")[0]

def _base_part(ctx, pruned):
    folder = ctx.actions.declare_directory("%s.parts/base/%s" % (ctx.label.name, _distribution(pruned)))
    run_action(
        ctx,
        ["pack_base", pruned, folder],
        inputs = [pruned],
        outputs = [folder],
        mnemonic = "PackBase",
        progress_message = "Packing " + pruned.basename,
        resource_set = holds_a_library,
    )
    return folder

def _changes_part(ctx, wheel, pruned):
    folder = ctx.actions.declare_directory("%s.parts/changes/%s" % (ctx.label.name, _distribution(wheel)))
    wheels = [wheel] + ([pruned] if pruned else [])
    run_action(
        ctx,
        ["pack_changes", ctx.file.lane, folder] + wheels,
        inputs = [ctx.file.lane] + wheels,
        outputs = [folder],
        mnemonic = "PackChanges",
        progress_message = "Packing the changes in " + wheel.basename,
    )
    return folder

def _image_impl(ctx):
    pruned = {_distribution(wheel): wheel for wheel in ctx.files.pruned}
    parts = ctx.files.parts + [_base_part(ctx, wheel) for wheel in pruned.values()]
    parts += [_changes_part(ctx, wheel, pruned.get(_distribution(wheel))) for wheel in ctx.files.wheels]
    folder = ctx.actions.declare_directory(ctx.label.name)
    target = target_text(ctx.attr.plan[PlanInfo].target, archs_of(ctx))
    run_action(
        ctx,
        ["image", ctx.attr.lane_name, ctx.file.lane, target, folder] + parts,
        inputs = [ctx.file.lane] + parts,
        outputs = [folder],
        mnemonic = "Image",
        progress_message = "Filling %{label}",
        execution_requirements = IN_PLACE,
    )
    return [DefaultInfo(files = depset([folder]))]

image = rule(
    implementation = _image_impl,
    attrs = ACTION_ATTRS | ARCH_ATTRS | {
        "lane": attr.label(allow_single_file = [".json"], mandatory = True),
        "lane_name": attr.string(mandatory = True),
        "parts": attr.label_list(doc = "Layers that no architecture changes."),
        "plan": attr.label(providers = [PlanInfo], mandatory = True),
        "pruned": attr.label_list(allow_files = True, doc = "What those of `wheels` were made from."),
        "wheels": attr.label_list(allow_files = True),
    },
)
