"""Declares the targets that users build for one lane."""

load("@enginekiln_lanes//:architectures.bzl", "EXTRA_ARCHS")
load("@enginekiln_lanes//:lanes.bzl", "RECIPES")
load(":architectures.bzl", "ARCHITECTURES", "SEVERAL", "as_manual")
load(":cpus.bzl", "CPUS", "cpu_suffix", "for_cpu", "warning")
load(":declared.bzl", "declared")
load(":gpu_properties.bzl", "gpu_properties")
load(":product.bzl", "product")
load(":variants.bzl", "PRODUCTS", "VARIABLES", "variants")
load(":warm.bzl", "warm")

def last_step(lane, cpu, kind, arch):
    """Selects a product's step from the repository that the compile flags call for."""
    return select({
        Label(":extensions_%s_ptx_%s" % (variant.extensions, variant.ptx)): declared("@%s%s//:%s" % (lane, variant.suffix, arch))
        for variant in variants(cpu)
        if variant.product == kind
    })

def engine_wheels(name, model_files = [], **kwargs):
    """Declares `<name>_wheel_<arch>`, and likewise `_wheelhouse_`, `_bundle_` and `_image_`.

    These targets are for x86_64. Each has a twin for Arm, whose name ends in `_aarch64`. With
    `several` for `<arch>`, one wheel serves all the architectures that `--archs` lists. The
    images, the twins and the targets for `several` are tagged `manual`. So are those for the
    architectures that you add, as in `--repo_env=EXTRA_ARCHS=sm75,sm103`.

    A recipe also gets `<name>_warm_<arch>`, which is tagged `manual` too. It launches the recipe on
    such a GPU, and gives a folder with the two files that `enginekiln warm` writes.

    Args:
      name: A lane or a recipe that WORKSPACE or MODULE.bazel declares, with
        `engine_lanes` or `engine_lane`.
      model_files: For `_warm_`, the files of a recipe's model, if that is a folder in the workspace.
      **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    for cpu in CPUS:
        for kind in PRODUCTS:
            for arch in ARCHITECTURES + EXTRA_ARCHS + [SEVERAL]:
                stem = "%s_%s_%s" % (name, kind, arch)
                attributes = as_manual(kwargs) if kind == "image" or arch not in ARCHITECTURES else for_cpu(kwargs, cpu)
                product(name = stem + cpu_suffix(cpu), step = last_step(name, cpu, kind, arch), **(warning(stem, arch, cpu) | attributes))
    if name not in RECIPES:
        return
    product(name = name + "_variables", step = last_step(name, "x86_64", VARIABLES, SEVERAL), tags = ["manual"])
    for arch in ARCHITECTURES + EXTRA_ARCHS:
        bundle = "%s_warm_%s_bundle" % (name, arch)
        product(name = bundle, is_input = True, step = last_step(name, "x86_64", "bundle", arch), tags = ["manual"])
        warm(
            name = "%s_warm_%s" % (name, arch),
            arch = arch,
            bundle = bundle,
            exec_properties = gpu_properties(arch),
            model_files = model_files,
            recipe = Label("@enginekiln_lanes//:%s.recipe" % name),
            variables = name + "_variables",
            **as_manual(kwargs)
        )
