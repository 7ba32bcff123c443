"""The build setting for the GPU architecture, and the transition that sets it."""

load(":architectures.bzl", "ARCHITECTURES", "canonical_arch")
load(":providers.bzl", "CudaArchInfo")

_SETTING = str(Label("//rules:cuda_arch"))

def _cuda_arch_flag_impl(ctx):
    text = ctx.build_setting_value
    arch = canonical_arch(text)
    if arch not in ARCHITECTURES:
        fail("unknown architecture '%s'. Choose one of: %s" % (text, " ".join(ARCHITECTURES)))
    return [CudaArchInfo(arch = arch)]

cuda_arch_flag = rule(implementation = _cuda_arch_flag_impl, build_setting = config.string(flag = True))

def _for_arch_impl(_settings, attr):
    # A wheel's bytes must not depend on the command line's mode.
    return {_SETTING: attr.arch, "//command_line_option:compilation_mode": "opt"}

for_arch = transition(
    implementation = _for_arch_impl,
    inputs = [],
    outputs = [_SETTING, "//command_line_option:compilation_mode"],
)
