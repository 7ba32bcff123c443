"""The targets of one lane."""

load(":architectures.bzl", "ARCHITECTURES")
load(":patched_wheel.bzl", "patched_wheel")
load(":pruned_wheel.bzl", "pruned_wheel")
load(":wheel_plan.bzl", "wheel_plan")
load(":wheelhouse.bzl", "wheelhouse")

def wheels_of(name, release, series, extensions = None, modules = None, **kwargs):
    """Declares `<name>_wheel_<arch>` for one distribution.

    Args:
      name: The targets' prefix.
      release: An engine_release.
      series: A patch_series.
      extensions: With an architecture appended, the label of the compiled extensions.
      modules: Likewise, that of the prebuilt modules that the wheel holds.
      **kwargs: Common attributes.
    """
    wheel_plan(name = name + "_overlay", release = release, series = series, **kwargs)
    for arch in ARCHITECTURES:
        pruned = "%s_pruned_%s" % (name, arch)
        pruned_wheel(name = pruned, arch = arch, plan = name + "_overlay", **kwargs)
        patched_wheel(
            name = "%s_wheel_%s" % (name, arch),
            arch = arch,
            extensions = [extensions + arch] if extensions else [],
            modules = modules and modules + arch,
            plan = name + "_overlay",
            pruned = pruned,
            **kwargs
        )

def engine_wheels(name, **kwargs):
    """Declares `<name>_wheel_<arch>`, `<name>_wheelhouse_<arch>` and `<name>_bundle_<arch>`.

    Args:
      name: A lane that WORKSPACE declares, with `engine_lanes` or `engine_lane`.
      **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    wheels_of(name, "@%s_release//:release" % name, "@%s_series//:series" % name, "@%s_series//:extensions_" % name, **kwargs)
    for arch in ARCHITECTURES:
        for kind, runtime in {"bundle": "@%s_wheels//:files" % name, "wheelhouse": None}.items():
            wheelhouse(
                name = "%s_%s_%s" % (name, kind, arch),
                lane = "@%s_release//:lane.json" % name,
                runtime = runtime,
                wheels = ["%s_wheel_%s" % (name, arch), "@%s_companions//:%s" % (name, arch)] +
                         (["@%s_companions//:bundled" % name] if runtime else []),
                **kwargs
            )
