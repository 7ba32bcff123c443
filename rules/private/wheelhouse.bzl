"""A folder with a lane's wheels and a hashed lock. With the runtime's wheels too, it is a bundle."""

load(":run_action.bzl", "ACTION_ATTRS", "IN_PLACE", "run_action")

def _wheelhouse_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    step = ["bundle", ctx.files.runtime[0].dirname] if ctx.files.runtime else ["wheelhouse"]
    run_action(
        ctx,
        step + [ctx.file.lane, folder] + ctx.files.wheels,
        inputs = [ctx.file.lane] + ctx.files.wheels + ctx.files.runtime,
        outputs = [folder],
        mnemonic = "Wheelhouse",
        progress_message = "Filling %{label}",
        execution_requirements = IN_PLACE if ctx.files.runtime else {},
    )
    return [DefaultInfo(files = depset([folder]))]

wheelhouse = rule(
    implementation = _wheelhouse_impl,
    attrs = ACTION_ATTRS | {
        "lane": attr.label(allow_single_file = [".json"], mandatory = True),
        "runtime": attr.label(allow_files = True, doc = "The lane's pinned files, in one folder."),
        "wheels": attr.label_list(allow_files = True),
    },
)
