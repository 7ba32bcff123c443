"""A folder with a lane's wheels and a hashed lock of its runtime."""

load(":run_action.bzl", "ACTION_ATTRS", "run_action")

def _wheelhouse_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    run_action(
        ctx,
        ["wheelhouse", ctx.file.lane, folder] + ctx.files.wheels,
        inputs = [ctx.file.lane] + ctx.files.wheels,
        outputs = [folder],
        mnemonic = "Wheelhouse",
        progress_message = "Filling %{label}",
    )
    return [DefaultInfo(files = depset([folder]))]

wheelhouse = rule(
    implementation = _wheelhouse_impl,
    attrs = ACTION_ATTRS | {
        "lane": attr.label(allow_single_file = [".json"], mandatory = True),
        "wheels": attr.label_list(allow_files = True),
    },
)
