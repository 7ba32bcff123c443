"""Builds a folder that holds the wheel of the YuE2 kernels, for one architecture."""

load(":architectures.bzl", "ARCHITECTURES")
load(":cpus.bzl", "CPUS", "cpu_suffix", "for_cpu", "warning")
load(":cuda_arch.bzl", "for_arch")
load(":run_action.bzl", "ACTION_ATTRS", "run_action")

def _kernel_wheel_impl(ctx):
    # The wheel serves any Python, and links the CUDA runtime statically.
    target = "%s///%s/" % (ctx.attr.cpu, ctx.attr.arch)
    name = "yue2_kernels-%s+%s-py3-none-manylinux_2_28_%s.whl" % (ctx.attr.version, ctx.attr.arch, ctx.attr.cpu)

    # The version gets a hash of the contents, so the file's name is not known yet.
    folder = ctx.actions.declare_directory(ctx.label.name)
    members = ["%s=%s" % (src.owner.name, src.path) for src in ctx.files.srcs]
    for library in ctx.files.libraries:
        package = library.basename.removeprefix("lib").removesuffix(".so")
        members.append("yue2_kernels/kernels/%s/%s=%s" % (package, library.basename, library.path))
    run_action(
        ctx,
        "kernel_wheel.pack_kernel_wheel",
        ["--members=" + member for member in members] + ["--name=" + name, "--out=" + folder.path],
        inputs = ctx.files.srcs + ctx.files.libraries,
        outputs = [folder],
        progress_message = "Packing " + name,
    )
    passed = ctx.actions.declare_file(ctx.label.name + ".audited")
    run_action(
        ctx,
        "kernel_wheel.audit_kernel_wheel",
        ["--folder=" + folder.path, "--target=" + target, "--out=" + passed.path],
        inputs = [folder],
        outputs = [passed],
        progress_message = "Auditing " + name,
    )
    return [DefaultInfo(files = depset([folder])), OutputGroupInfo(_validation = depset([passed]))]

_kernel_wheel = rule(
    implementation = _kernel_wheel_impl,
    attrs = ACTION_ATTRS | {
        "arch": attr.string(values = ARCHITECTURES, mandatory = True),
        "cpu": attr.string(values = CPUS, mandatory = True),
        "libraries": attr.label_list(cfg = for_arch, doc = "Each `lib<name>.so` goes to `kernels/<name>`."),
        "srcs": attr.label_list(allow_files = True, doc = "Named in the wheel as in their package."),
        "version": attr.string(mandatory = True),
    },
)

def kernel_wheels(name, **kwargs):
    """Declares `<name>_<arch>`, for each CPU as `engine_wheels` does.

    Args:
      name: The targets' prefix.
      **kwargs: `srcs`, `libraries`, `version` and common attributes.
    """
    for cpu in CPUS:
        for arch in ARCHITECTURES:
            stem = "%s_%s" % (name, arch)
            _kernel_wheel(name = stem + cpu_suffix(cpu), arch = arch, cpu = cpu, **(warning(stem, arch, cpu) | for_cpu(kwargs, cpu)))
