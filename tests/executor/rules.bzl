"""Actions and tests from a line of shell, for the executor's tests."""

def _step_impl(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".out")
    ctx.actions.run_shell(
        command = "(%s) > %s" % (ctx.attr.script, out.path),
        arguments = [file.path for file in ctx.files.srcs],
        inputs = ctx.files.srcs,
        outputs = [out],
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([out]))]

_ATTRS = {"script": attr.string(), "srcs": attr.label_list(allow_files = True)}

step = rule(implementation = _step_impl, attrs = _ATTRS)

def _script_test_impl(ctx):
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, "#!/bin/sh -e\n" + ctx.attr.script, is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles(ctx.files.srcs))]

script_test = rule(implementation = _script_test_impl, attrs = _ATTRS, test = True)
