"""Runs one step of enginekiln.bazel.actions on the pinned Python."""

load(":archs_flag.bzl", "archs_of")
load(":providers.bzl", "PythonInfo")
load(":python.bzl", "PYTHON_ATTRS")

ACTION_ATTRS = PYTHON_ATTRS | {"_actions": attr.label(default = "//python:actions")}

# For outputs of gigabytes, or of links to them, which a sandbox, an executor or a cache would copy.
IN_PLACE = {"local": "", "no-cache": ""}

def run_action(ctx, arguments, inputs, env = {}, **kwargs):
    """Registers the action.

    Args:
      ctx: Of a rule that has ACTION_ATTRS.
      arguments: The step's name, then its arguments.
      inputs: A list of File.
      env: More variables.
      **kwargs: For ctx.actions.run.
    """
    code = ctx.attr._actions[PythonInfo]
    command = ctx.actions.args().add_all(["-sBP", "-m", "enginekiln.bazel.actions"])
    command.add_all(arguments, expand_directories = False)
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = [command],
        inputs = inputs,
        tools = depset(ctx.files._python_files + ctx.files._git_files, transitive = [code.files]),
        env = env | {
            "ENGINEKILN_GIT": ctx.file._git.path,
            "PYTHONPATH": ":".join([root.path for root in code.roots.to_list()]),
            "PYTHONUTF8": "1",
        },
        **kwargs
    )

def holds_a_library(_os, _inputs):
    """The resources of an action that unpacks a whole library; the largest has 1.1 GB."""
    return {"cpu": 1, "memory": 2000}

def target_text(target, archs = None):
    """As Target.parse reads it: for these architectures, or else for all of the target's."""
    return "/".join([target.cpu, target.python, target.cuda, archs or ",".join(target.archs)])

def wheel_version(upstream, archs, patch_set):
    """As enginekiln.wheels.manifest writes it."""
    version = upstream.basename.split("-")[1]
    return "%s%s%s.%s" % (version, "." if "+" in version else "+", archs.replace(",", "."), patch_set)

def declare_wheel(ctx, upstream, patch_set):
    distribution, _, tags = upstream.basename.split("-", 2)
    version = wheel_version(upstream, archs_of(ctx), patch_set)
    return ctx.actions.declare_file("%s/%s-%s-%s" % (ctx.label.name, distribution, version, tags))

def audit(ctx, wheel, parent, target, **kwargs):
    """Makes every build of `wheel` fail unless it passes its audit."""
    passed = ctx.actions.declare_file(ctx.label.name + ".audited")
    run_action(
        ctx,
        ["audit", wheel, parent, target, passed],
        inputs = [wheel, parent],
        outputs = [passed],
        mnemonic = "AuditWheel",
        progress_message = "Auditing " + wheel.basename,
        **kwargs
    )
    return OutputGroupInfo(_validation = depset([passed]))
