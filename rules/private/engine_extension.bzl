"""One of vLLM's extension modules, linked and then compressed for a wheel."""

load(":declared.bzl", "declared")
load(":run_action.bzl", "ACTION_ATTRS", "holds_a_library", "run_action")

def _packed_extension_impl(ctx):
    packed = ctx.actions.declare_file(ctx.label.name + ".zip")
    run_action(
        ctx,
        ["pack_extension", ctx.file.library, "vllm/" + ctx.file.library.basename, packed, ctx.attr.notice],
        inputs = [ctx.file.library],
        outputs = [packed],
        mnemonic = "PackExtension",
        progress_message = "Compressing " + ctx.file.library.basename,
        resource_set = holds_a_library,
    )
    return [DefaultInfo(files = depset([packed]))]

_packed_extension = rule(
    implementation = _packed_extension_impl,
    attrs = ACTION_ATTRS | {
        "library": attr.label(allow_single_file = True, mandatory = True),
        "notice": attr.string(),
    },
)

def engine_extension(name, deps, uses_torch, uses_driver, notice):
    """Declares `<name>.abi3.so`, and `<name>` for a wheel.

    Args:
      name: The module's name, such as `_moe_C`.
      deps: A library for each of its sources.
      uses_torch: Whether it calls torch.
      uses_driver: Whether it calls CUDA's driver.
      notice: What it lacks of upstream's binary, if anything.
    """

    # The stubs only name what the extension loads. The CUDA runtime is torch's, as upstream's is.
    needed = [Label(":libtorch.so"), Label(declared("@enginekiln_cuda//:shared_runtime"))] if uses_torch else []
    needed += [Label(":libcuda.so")] if uses_torch or uses_driver else []
    native.cc_binary(
        name = name + ".abi3.so",
        deps = deps,
        linkshared = True,
        additional_linker_inputs = needed,
        linkopts = ["-Wl,--push-state,--no-as-needed,$(location %s),--pop-state" % library for library in needed] +
                   ["-ldl", "-pthread", "-Wl,--strip-debug,--exclude-libs,libstdc++.a"],
    )
    _packed_extension(name = name, library = name + ".abi3.so", notice = notice)
