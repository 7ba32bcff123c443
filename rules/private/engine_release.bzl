"""An upstream release, ready to be patched."""

load(":providers.bzl", "ReleaseInfo")
load(":run_action.bzl", "ACTION_ATTRS", "run_action")

def _engine_release_impl(ctx):
    indexed = None
    if ctx.file.sdist:
        indexed = ctx.actions.declare_file(ctx.label.name + ".zip")
        run_action(
            ctx,
            ["index", ctx.file.sdist, indexed],
            inputs = [ctx.file.sdist],
            outputs = [indexed],
            mnemonic = "IndexSdist",
            progress_message = "Indexing " + ctx.file.sdist.basename,
        )
    return [
        DefaultInfo(files = depset([ctx.file.wheel])),
        ReleaseInfo(wheel = ctx.file.wheel, sdist = indexed, needs = ctx.attr.needs, runtime = ctx.attr.runtime),
    ]

engine_release = rule(
    implementation = _engine_release_impl,
    attrs = ACTION_ATTRS | {
        "needs": attr.string_list(),
        "runtime": attr.string_dict(mandatory = True),
        "sdist": attr.label(allow_single_file = [".tar.gz"]),
        "wheel": attr.label(allow_single_file = [".whl"], mandatory = True),
    },
)
