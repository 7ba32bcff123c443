"""Runs enginekiln/steps/compiler.py, which has no other part of enginekiln among its inputs."""

load(":declared.bzl", "declared")

RECIPE_ATTRS = {
    "gcc": attr.label(mandatory = True, doc = "All of that for the target's CPU."),
    "_compiler": attr.label(default = "//python:enginekiln/steps/compiler.py", allow_single_file = True),
    "_cuda": attr.label(default = declared("@enginekiln_cuda//:toolkit")),
    "_nvcc": attr.label(default = declared("@enginekiln_cuda//:nvcc"), allow_single_file = True),
}

def compile_recipe(ctx, recipe, headers, out, **kwargs):
    """Registers the action.

    Args:
      ctx: Of a rule that has ACTION_ATTRS and RECIPE_ATTRS.
      recipe: A File.
      headers: A list of File: the archives that it shares with other recipes.
      out: The library or the object.
      **kwargs: For ctx.actions.run.
    """
    tools = [ctx.file._nvcc.dirname.removesuffix("/bin"), ctx.attr.gcc.label.workspace_root]
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = [ctx.actions.args().add_all(["-sSBP", ctx.file._compiler, recipe] + tools + [out] + headers)],
        inputs = [recipe] + headers,
        tools = depset(ctx.files._python_files + ctx.files._compiler + ctx.files._cuda + ctx.files.gcc),
        outputs = [out],
        **kwargs
    )
