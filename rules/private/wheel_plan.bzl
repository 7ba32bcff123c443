"""Applies a series to a release, once for all architectures."""

load(":architectures.bzl", "ARCHITECTURES")
load(":providers.bzl", "PlanInfo", "ReleaseInfo", "SeriesInfo")
load(":run_action.bzl", "ACTION_ATTRS", "run_action", "target_text")

def _wheel_plan_impl(ctx):
    release, series = ctx.attr.release[ReleaseInfo], ctx.attr.series[SeriesInfo]
    target = struct(archs = ARCHITECTURES, **release.runtime)
    overlay = ctx.actions.declare_file(ctx.label.name + ".zip")
    sources = [release.wheel] + ([release.sdist] if release.sdist else [])
    cmake = series.cmake[0].owner.workspace_root + "/site" if series.cmake else ""
    run_action(
        ctx,
        ["plan", series.folder, series.shown_as, target_text(target), cmake, release.packages, overlay] + sources,
        inputs = series.files + series.cmake + sources,
        outputs = [overlay],
        mnemonic = "ApplyPatches",
        progress_message = "Applying " + series.shown_as,
    )
    return [
        DefaultInfo(files = depset([overlay])),
        PlanInfo(target = target, upstream = release.wheel, needs = release.needs, patch_set = series.patch_set + release.suffix, overlay = overlay),
    ]

wheel_plan = rule(
    implementation = _wheel_plan_impl,
    attrs = ACTION_ATTRS | {
        "release": attr.label(providers = [ReleaseInfo], mandatory = True),
        "series": attr.label(providers = [SeriesInfo], mandatory = True),
    },
)
