"""The build setting --archs, for a wheel that serves several GPU architectures."""

load(":architectures.bzl", "ARCHITECTURES", "parse_arch")
load(":providers.bzl", "ArchsInfo")

def _archs_flag_impl(ctx):
    named = [parse_arch(text) for text in ctx.build_setting_value.split(",") if text.strip()]
    return [ArchsInfo(archs = [arch for arch in ARCHITECTURES if arch in named])]

archs_flag = rule(implementation = _archs_flag_impl, build_setting = config.string(flag = True))
