"""An image's layers of the wheels that a lane takes as they are. All architectures share them."""

load(":run_action.bzl", "ACTION_ATTRS", "IN_PLACE", "holds_a_library", "run_action")

def _runtime_layers_impl(ctx):
    if ctx.attr.origin.startswith("oci"):
        fail("this lane starts from an image, which Bazel does not add a layer to. Run `enginekiln image` on it.")
    folder = ctx.actions.declare_directory(ctx.label.name)
    run_action(
        ctx,
        ["pack_runtime", ctx.file.lane, ctx.files.runtime[0].dirname if ctx.files.runtime else "", folder] + ctx.attr.built,
        inputs = [ctx.file.lane] + ctx.files.runtime,
        outputs = [folder],
        mnemonic = "PackRuntime",
        progress_message = "Packing %{label}",
        resource_set = holds_a_library,
        execution_requirements = IN_PLACE,
    )
    return [DefaultInfo(files = depset([folder]))]

runtime_layers = rule(
    implementation = _runtime_layers_impl,
    attrs = ACTION_ATTRS | {
        "built": attr.string_list(doc = "The packages to leave out."),
        "lane": attr.label(allow_single_file = [".json"], mandatory = True),
        "origin": attr.string(doc = "That of the engine's wheel."),
        "runtime": attr.label(allow_files = True, mandatory = True, doc = "The lane's pinned files, in one folder."),
    },
)
