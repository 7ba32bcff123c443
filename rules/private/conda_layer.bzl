"""An image's layer of conda packages."""

load(":declared.bzl", "declared")
load(":run_action.bzl", "ACTION_ATTRS", "holds_a_library", "run_action")

def _conda_layer_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    run_action(
        ctx,
        ["pack_conda", ctx.attr.kind, ctx.file.lock, ctx.files.packages[0].dirname, folder],
        inputs = [ctx.file.lock] + ctx.files.packages + ctx.files._zstd_files,
        outputs = [folder],
        env = {"ENGINEKILN_ZSTD": ctx.file._zstd.path},
        mnemonic = "PackConda",
        progress_message = "Packing %{label}",
        resource_set = holds_a_library,
    )
    return [DefaultInfo(files = depset([folder]))]

conda_layer = rule(
    implementation = _conda_layer_impl,
    attrs = ACTION_ATTRS | {
        "kind": attr.string(values = ["image", "system"], mandatory = True, doc = "The lock's name."),
        "lock": attr.label(allow_single_file = [".json"], mandatory = True),
        "packages": attr.label(allow_files = True, mandatory = True, doc = "The lock's files, in one folder."),
        "_zstd": attr.label(default = declared("@enginekiln_zstd//:program"), allow_single_file = True),
        "_zstd_files": attr.label(default = declared("@enginekiln_zstd//:files")),
    },
)
