"""The rule for a target that users name: a lane's wheel, wheelhouse, bundle or image."""

load(":providers.bzl", "StepInfo")
load(":run_action.bzl", "ACTION_ATTRS")
load(":step.bzl", "run_command")

def _product_impl(ctx):
    # The graph's last step runs here, and not behind an alias, so that its files are in
    # `bazel-bin/<name>` and are no links.
    return [DefaultInfo(files = depset(run_command(ctx, ctx.attr.step[StepInfo].command).values()))]

product = rule(
    implementation = _product_impl,
    attrs = ACTION_ATTRS | {"step": attr.label(providers = [StepInfo], mandatory = True)},
)
