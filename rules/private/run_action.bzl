"""Registers an action that calls a function of enginekiln.steps on the pinned Python."""

load(":providers.bzl", "PythonInfo")
load(":python.bzl", "PYTHON_ATTRS", "run_python")

ACTION_ATTRS = PYTHON_ATTRS | {"_actions": attr.label(default = "//python:actions")}

_ENTRY_POINT = ["bazel/__main__.py", "base/errors.py"]

def run_action(ctx, function, flags, inputs, outputs, code = [], env = {}, **kwargs):
    """Registers the action.

    Args:
      ctx: The context of a rule that has ACTION_ATTRS.
      function: The function's name, such as `wheel.prune`.
      flags: Its arguments, each as `--name=value`.
      inputs: A list or a depset of the files that it reads.
      outputs: The files that it writes.
      code: If given, the only files of enginekiln that it runs. No other edit then repeats it.
      env: More environment variables.
      **kwargs: Passed to ctx.actions.run.
    """
    library = ctx.attr._actions[PythonInfo]
    roots, tools = library.roots.to_list(), [library.files, depset(ctx.files._git_files)]
    if code:
        endings = tuple(["/enginekiln/" + path for path in _ENTRY_POINT + code])
        roots, tools = roots[:1], [depset([file for file in library.files.to_list() if file.path.endswith(endings)])]
    run_python(
        ctx,
        arguments = ["-m", "enginekiln.bazel", "steps." + function] + flags,
        roots = roots,
        tools = tools,
        inputs = inputs,
        outputs = outputs,
        env = env | {"ENGINEKILN_GIT": ctx.file._git.path},
        mnemonic = function.rpartition(".")[2].title().replace("_", ""),
        **kwargs
    )
