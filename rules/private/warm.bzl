"""The rule that records a recipe's launch on a GPU, as `enginekiln warm` does outside Bazel."""

load(":declared.bzl", "declared")
load(":providers.bzl", "PythonInfo")
load(":python.bzl", "PYTHON_ATTRS", "run_python")

def _warm_impl(ctx):
    out = ctx.actions.declare_directory(ctx.label.name)
    flags = ["--%s=%s" % ("lock" if file.extension == "lock" else "recipe", file.path) for file in ctx.files.recipe]
    flags += ["--bundle=" + ctx.file.bundle.path, "--arch=" + ctx.attr.arch, "--out=" + out.path]
    flags += ["--variables=" + ctx.file.variables.path, "--ptx_tools=%s/site" % ctx.attr._ptx.label.workspace_root]
    library = ctx.attr._enginekiln[PythonInfo]
    run_python(
        ctx,
        arguments = ["-m", "enginekiln.bazel", "serving.recording.from_bundle.warm"] + flags,
        roots = library.roots.to_list(),
        tools = [library.files, depset(ctx.files._headers + ctx.files._ptx)],
        inputs = [ctx.file.bundle, ctx.file.variables] + ctx.files.recipe + ctx.files.model_files,
        outputs = [out],
        use_default_shell_env = True,
        mnemonic = "Warm",
        progress_message = "Recording a launch for %{label}",
        execution_requirements = {"resources:gpu:1": ""} | ({} if ctx.files.model_files else {"requires-network": ""}),
    )
    return [DefaultInfo(files = depset([out]))]

warm = rule(
    implementation = _warm_impl,
    attrs = PYTHON_ATTRS | {
        "arch": attr.string(mandatory = True),
        "bundle": attr.label(allow_single_file = True, mandatory = True),
        "model_files": attr.label_list(allow_files = True),
        "recipe": attr.label(mandatory = True, doc = "The recipe's file, and its lock if it has one."),
        "variables": attr.label(allow_single_file = True, mandatory = True),
        "_enginekiln": attr.label(default = "//python:enginekiln"),
        # Triton compiles its launcher against them.
        "_headers": attr.label(default = declared("@enginekiln_python//:headers")),
        "_ptx": attr.label(default = declared("@enginekiln_ptx//:programs")),
    },
)
