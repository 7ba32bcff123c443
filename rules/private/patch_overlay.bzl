"""Applies a series to a release, once for all architectures."""

load(":providers.bzl", "ReleaseInfo", "SeriesInfo")
load(":run_action.bzl", "ACTION_ATTRS", "run_action")

def _patch_overlay_impl(ctx):
    release, series = ctx.attr.release[ReleaseInfo], ctx.attr.series[SeriesInfo]
    overlay = ctx.actions.declare_file(ctx.label.name + ".zip")
    sources = [release.wheel] + ([release.sdist] if release.sdist else [])
    folder = series.files[0].dirname if series.files else ""
    run_action(
        ctx,
        ["patch", folder, series.shown_as, overlay] + sources,
        inputs = series.files + sources,
        outputs = [overlay],
        mnemonic = "ApplyPatches",
        progress_message = "Applying " + series.shown_as,
    )
    return [DefaultInfo(files = depset([overlay])), release, series]

patch_overlay = rule(
    implementation = _patch_overlay_impl,
    attrs = ACTION_ATTRS | {
        "release": attr.label(providers = [ReleaseInfo], mandatory = True),
        "series": attr.label(providers = [SeriesInfo], mandatory = True),
    },
)
