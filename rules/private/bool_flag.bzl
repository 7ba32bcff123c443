"""A build setting that is on or off."""

load(":providers.bzl", "FlagInfo")

def _bool_flag_impl(ctx):
    return [FlagInfo(value = ctx.build_setting_value)]

bool_flag = rule(implementation = _bool_flag_impl, build_setting = config.bool(flag = True))
