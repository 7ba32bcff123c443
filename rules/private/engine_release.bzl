"""An upstream release, ready to be patched."""

load(":providers.bzl", "ReleaseInfo")
load(":run_action.bzl", "ACTION_ATTRS", "run_action")

def _indexed(ctx):
    indexed = ctx.actions.declare_file(ctx.label.name + ".zip")
    run_action(
        ctx,
        ["index", ctx.file.sdist, indexed],
        inputs = [ctx.file.sdist],
        outputs = [indexed],
        mnemonic = "IndexSdist",
        progress_message = "Indexing " + ctx.file.sdist.basename,
    )
    return indexed

def _grafted(ctx):
    distribution, _, tags = ctx.file.wheel.basename.split("-", 2)
    names = ["%s-%s-%s" % (distribution, ctx.attr.version, tags), "sources.zip"]
    outputs = [ctx.actions.declare_file("%s.d/%s" % (ctx.label.name, name)) for name in names]
    inputs = [ctx.file.wheel, ctx.file.sdist, ctx.file.source]
    run_action(
        ctx,
        ["overlay_source"] + inputs + [ctx.attr.version, outputs[0].dirname],
        inputs = inputs,
        outputs = outputs,
        mnemonic = "GraftSource",
        progress_message = "Laying a source tree over " + ctx.file.wheel.basename,
    )
    return outputs

def _engine_release_impl(ctx):
    wheel, sdist = _grafted(ctx) if ctx.file.source else (ctx.file.wheel, ctx.file.sdist and _indexed(ctx))
    return [
        DefaultInfo(files = depset([wheel])),
        ReleaseInfo(
            wheel = wheel,
            sdist = sdist,
            needs = ctx.attr.needs,
            packages = ctx.attr.packages,
            runtime = ctx.attr.runtime,
            suffix = ctx.attr.suffix,
        ),
    ]

engine_release = rule(
    implementation = _engine_release_impl,
    attrs = ACTION_ATTRS | {
        "needs": attr.string_list(),
        "packages": attr.string(default = "{}"),
        "runtime": attr.string_dict(mandatory = True),
        "sdist": attr.label(allow_single_file = [".tar.gz", ".zip"]),
        "source": attr.label(allow_single_file = [".zip"], doc = "A source tree, to lay over the wheel."),
        "suffix": attr.string(),
        "version": attr.string(doc = "That of the result, with a `source`."),
        "wheel": attr.label(allow_single_file = [".whl"], mandatory = True),
    },
)
