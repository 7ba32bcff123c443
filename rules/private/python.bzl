"""The rules for Python libraries, programs and tests that run on the pinned interpreter."""

load(":declared.bzl", "declared")
load(":providers.bzl", "PythonInfo")

PYTHON_ATTRS = {
    "_git": attr.label(default = declared("@enginekiln_git//:program"), allow_single_file = True),
    "_git_files": attr.label(default = declared("@enginekiln_git//:files")),
    "_python": attr.label(default = declared("@enginekiln_python//:bin/python3.12"), allow_single_file = True),
    "_python_files": attr.label(default = declared("@enginekiln_python//:runtime")),
}

_LIBRARY_ATTRS = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(providers = [PythonInfo]),
    "root": attr.string(doc = "The import root of `srcs`, relative to this package."),
    "srcs": attr.label_list(allow_files = True),
}

def _join(*parts):
    return "/".join([part for part in parts if part]) or "."

def _python_info(ctx):
    repository = "../" + ctx.label.repo_name if ctx.label.repo_name else ""
    root = struct(
        path = _join(ctx.label.workspace_root, ctx.label.package, ctx.attr.root),
        short_path = _join(repository, ctx.label.package, ctx.attr.root),
    )
    deps = [dep[PythonInfo] for dep in ctx.attr.deps]
    data = [target[DefaultInfo].default_runfiles.files for target in ctx.attr.data]
    return PythonInfo(
        files = depset(ctx.files.srcs + ctx.files.data, transitive = data + [dep.files for dep in deps]),
        roots = depset(
            [root] if ctx.attr.srcs else [],
            transitive = [dep.roots for dep in deps],
            order = "preorder",
        ),
    )

def run_python(ctx, arguments, roots, tools, env = {}, **kwargs):
    """Registers an action that runs the pinned Python, with none of the host's packages.

    Args:
      ctx: The context of a rule that has PYTHON_ATTRS.
      arguments: The module or script, and its arguments.
      roots: The import roots, from a PythonInfo.
      tools: A list of depsets, with the code and the programs that it runs.
      env: More environment variables.
      **kwargs: Passed to ctx.actions.run.
    """
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = [ctx.actions.args().add_all(["-sSBP"] + arguments)],
        tools = depset(ctx.files._python_files, transitive = tools),
        env = env | {"PYTHONPATH": ":".join([root.path for root in roots]), "PYTHONUTF8": "1"},
        **kwargs
    )

def _python_library_impl(ctx):
    info = _python_info(ctx)
    return [info, DefaultInfo(files = info.files)]

python_library = rule(implementation = _python_library_impl, attrs = _LIBRARY_ATTRS)

def _python_program_impl(ctx):
    info = _python_info(ctx)
    launcher = ctx.actions.declare_file(ctx.label.name)
    arguments = [ctx.expand_location(argument, ctx.attr.data + ctx.attr.srcs) for argument in ctx.attr.arguments]
    ctx.actions.expand_template(
        template = ctx.file._launcher,
        output = launcher,
        is_executable = True,
        substitutions = {
            "{arguments}": " ".join(["'%s'" % argument for argument in arguments]),
            "{git}": ctx.file._git.short_path,
            "{module}": ctx.attr.module,
            "{python_path}": ":".join(["$root/" + root.short_path for root in info.roots.to_list()]),
            "{python}": ctx.file._python.short_path,
            "{workspace}": ctx.workspace_name,
        },
    )
    files = depset(ctx.files._python_files + ctx.files._git_files, transitive = [info.files])
    environment = {key: ctx.expand_location(value, ctx.attr.data) for key, value in ctx.attr.env.items()}
    return [
        DefaultInfo(executable = launcher, runfiles = ctx.runfiles(transitive_files = files)),
        RunEnvironmentInfo(environment),
    ]

_PROGRAM_ATTRS = _LIBRARY_ATTRS | PYTHON_ATTRS | {
    "arguments": attr.string_list(doc = "Come before the command line's."),
    "env": attr.string_dict(),
    "module": attr.string(mandatory = True, doc = "Run as with `python -m`."),
    "_launcher": attr.label(default = ":launcher.sh.tpl", allow_single_file = True),
}

python_binary = rule(implementation = _python_program_impl, attrs = _PROGRAM_ATTRS, executable = True)
python_test = rule(implementation = _python_program_impl, attrs = _PROGRAM_ATTRS, test = True)
