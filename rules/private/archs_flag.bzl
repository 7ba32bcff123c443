"""The build setting for a wheel that serves several GPU architectures."""

load(":architectures.bzl", "ARCHITECTURES", "CHOICES", "SEVERAL", "canonical_arch")
load(":providers.bzl", "ArchsInfo")

ARCH_ATTRS = {
    "arch": attr.string(values = CHOICES, mandatory = True),
    "_archs": attr.label(default = "//rules:archs"),
}

def _archs_flag_impl(ctx):
    named = [canonical_arch(text) for text in ctx.build_setting_value.split(",") if text.strip()]
    for arch in named:
        if arch not in ARCHITECTURES:
            fail("unknown architecture '%s'. Choose one of: %s" % (arch, " ".join(ARCHITECTURES)))
    return [ArchsInfo(archs = [arch for arch in ARCHITECTURES if arch in named])]

archs_flag = rule(implementation = _archs_flag_impl, build_setting = config.string(flag = True))

def archs_of(ctx):
    """Those that a target is for.

    Args:
      ctx: Of a rule that has ARCH_ATTRS.

    Returns:
      One architecture, or a list such as `sm89,sm120`.
    """
    archs = ctx.attr._archs[ArchsInfo].archs
    if ctx.attr.arch == SEVERAL and len(archs) < 2:
        fail("name two or more architectures, as in --archs=sm89,sm120")
    return ",".join(archs) if ctx.attr.arch == SEVERAL else ctx.attr.arch
