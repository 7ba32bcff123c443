"""The targets of one lane."""

load(":architectures.bzl", "CHOICES", "SEVERAL", "as_manual", "for_choice")
load(":cpus.bzl", "CPUS", "cpu_suffix", "for_cpu", "lane_prefix", "warning")
load(":declared.bzl", "declared")
load(":image.bzl", "image")
load(":patched_wheel.bzl", "patched_wheel")
load(":pruned_wheel.bzl", "pruned_wheel")
load(":wheel_plan.bzl", "wheel_plan")
load(":wheelhouse.bzl", "wheelhouse")

def _with_ptx(compiled, otherwise):
    return select({Label(":compiles_ptx"): compiled, "//conditions:default": otherwise})

def wheels_of(name, release, series, cpu, cubins = None, extensions = None, modules = None, is_lane = False, **kwargs):
    """Declares `<name>_wheel_<arch>` for one distribution.

    Args:
      name: The targets' prefix.
      release: An engine_release.
      series: A patch_series.
      cpu: That of the release.
      cubins: With an architecture appended, the label of the compiled PTX.
      extensions: Likewise, that of the compiled extensions.
      modules: Likewise, that of the prebuilt modules that the wheel holds.
      is_lane: Whether users name these targets, beside those of the other CPUs.
      **kwargs: Common attributes.
    """
    suffix = cpu_suffix(cpu) if is_lane else ""
    plan = "%s_overlay%s" % (name, suffix)
    wheel_plan(name = plan, release = release, series = series, **kwargs)
    for arch in CHOICES:
        pruned, stem = "%s_pruned_%s%s" % (name, arch, suffix), "%s_wheel_%s" % (name, arch)
        pruned_wheel(name = pruned, arch = arch, cubins = _with_ptx([cubins + arch], []) if cubins else [], plan = plan, **for_choice(kwargs, arch))
        patched_wheel(
            name = stem + suffix,
            arch = arch,
            extensions = [extensions + arch] if extensions and arch != SEVERAL else [],
            has_cubins = _with_ptx(bool(cubins), False),
            modules = modules and modules + arch,
            plan = plan,
            pruned = pruned,
            **((warning(stem, arch, cpu) if is_lane else {}) | for_choice(kwargs, arch))
        )

def _targets_for(name, cpu, attributes):
    lane, suffix = declared("@" + lane_prefix(name, cpu)), cpu_suffix(cpu)
    wheels_of(name, lane + "_release//:release", lane + "_series//:series", cpu, lane + "_ptx//:release_", lane + "_series//:extensions_", is_lane = True, **attributes)
    for arch in CHOICES:
        wheels = ["%s_wheel_%s%s" % (name, arch, suffix), lane + "_companions//:" + arch]
        bundled, stem = [lane + "_companions//:bundled"], "%s_image_%s" % (name, arch)
        image(
            name = stem + suffix,
            arch = arch,
            lane = lane + "_release//:lane.json",
            lane_name = name,
            parts = [Label(":%s_layer%s" % (kind, suffix)) for kind in ["system", "image"]] + [lane + "_companions//:runtime_layers"],
            plan = "%s_overlay%s" % (name, suffix),
            pruned = ["%s_pruned_%s%s" % (name, arch, suffix), lane + "_companions//:pruned_" + arch],
            wheels = wheels + bundled,
            **(warning(stem, arch, cpu) | as_manual(attributes))
        )
        for kind, runtime in {"bundle": lane + "_wheels//:files", "wheelhouse": None}.items():
            stem = "%s_%s_%s" % (name, kind, arch)
            wheelhouse(
                name = stem + suffix,
                lane = lane + "_release//:lane.json",
                runtime = runtime,
                wheels = wheels + (bundled if runtime else []),
                **(warning(stem, arch, cpu) | for_choice(attributes, arch))
            )

def engine_wheels(name, **kwargs):
    """Declares `<name>_wheel_<arch>`, and likewise `_wheelhouse_`, `_bundle_` and `_image_`.

    They are for x86_64. Each has a twin that ends in `_aarch64`, and is tagged `manual`, as
    every image is. With `several` for `<arch>`, one wheel serves all the architectures that `--archs` lists.

    Args:
      name: A lane that WORKSPACE or MODULE.bazel declares, with `engine_lanes` or `engine_lane`.
      **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    for cpu in CPUS:
        _targets_for(name, cpu, for_cpu(kwargs, cpu))
