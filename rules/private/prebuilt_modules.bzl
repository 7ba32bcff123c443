"""The modules that a package would compile at start-up, one action each."""

load(":architectures.bzl", "ARCHITECTURES")
load(":providers.bzl", "ModulesInfo", "ReleaseInfo", "SeriesInfo")
load(":run_action.bzl", "ACTION_ATTRS", "run_action", "wheel_version")

def _one_source(_os, _inputs):
    return {"cpu": 1, "memory": 2048}

def _many_sources(_os, _inputs):
    """As PARALLEL_COMPILES in enginekiln.build.prebuilt.compiler."""
    return {"cpu": 4, "memory": 8192}

def _compile(ctx, recipe, headers, stem, resource_set):
    library = ctx.actions.declare_file("%s/%s.so" % (ctx.label.name, stem))
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = [ctx.actions.args().add_all([
            "-sSBP",
            ctx.file._compiler,
            recipe,
            headers,
            ctx.file._nvcc.dirname.removesuffix("/bin"),
            ctx.attr._gcc.label.workspace_root,
            library,
        ])],
        inputs = [recipe, headers],
        tools = depset(ctx.files._python_files + ctx.files._compiler + ctx.files._cuda + ctx.files._gcc),
        outputs = [library],
        mnemonic = "CompileModule",
        progress_message = "Compiling %s for %s" % (stem.partition(".")[0], ctx.attr.arch),
        resource_set = resource_set,
    )
    return library

def _prebuilt_modules_impl(ctx):
    upstream = ctx.attr.overlay[ReleaseInfo].wheel
    is_sglang = upstream.basename.startswith("sglang-")
    index, headers = [ctx.actions.declare_file("%s/%s" % (ctx.label.name, name)) for name in ["index.json", "headers.zip"]]
    recipes = [ctx.actions.declare_file("%s/%s.zip" % (ctx.label.name, stem)) for stem in ctx.attr.stems]

    # An edit repeats this step, and the compiles only of those recipes that it changes.
    sources = [upstream, ctx.file.overlay] + ctx.files.tools
    run_action(
        ctx,
        ["describe_modules", ctx.attr.modules, ctx.attr.arch, index.dirname] + sources,
        inputs = sources,
        outputs = [index, headers] + recipes,
        mnemonic = "DescribeModules",
        progress_message = "Reading how %s compiles its modules" % upstream.basename,
    )
    resource_set = _one_source if is_sglang else _many_sources
    libraries = [_compile(ctx, recipe, headers, stem, resource_set) for recipe, stem in zip(recipes, ctx.attr.stems)]
    version = wheel_version(upstream, ctx.attr.arch, ctx.attr.overlay[SeriesInfo].patch_set)
    name = "sglang_prebuilt-%s-py3-none-manylinux_2_28_x86_64.whl" % version if is_sglang else "modules.zip"
    packed = ctx.actions.declare_file("%s/%s" % (ctx.label.name, name))
    run_action(
        ctx,
        ["pack_modules", index, ctx.attr.arch, packed],
        inputs = [index] + libraries,
        outputs = [packed],
        mnemonic = "PackModules",
        progress_message = "Compressing the modules of " + upstream.basename,
    )
    return [DefaultInfo(files = depset([packed])), ModulesInfo(suffix = ctx.attr.suffix)]

prebuilt_modules = rule(
    implementation = _prebuilt_modules_impl,
    doc = "For FlashInfer, files for its wheel. For SGLang, a wheel of their own.",
    attrs = ACTION_ATTRS | {
        "arch": attr.string(values = ARCHITECTURES, mandatory = True),
        "modules": attr.string(mandatory = True, doc = "As enginekiln.build.prebuilt.choice prints them."),
        "overlay": attr.label(allow_single_file = True, providers = [ReleaseInfo, SeriesInfo], mandatory = True),
        "stems": attr.string_list(mandatory = True),
        "suffix": attr.string(mandatory = True),
        "tools": attr.label_list(allow_files = [".whl"]),
        "_compiler": attr.label(default = "//python:enginekiln/build/prebuilt/compiler.py", allow_single_file = True),
        "_cuda": attr.label(default = "@enginekiln_cuda//:toolkit"),
        "_gcc": attr.label(default = "@enginekiln_gcc//:all"),
        "_nvcc": attr.label(default = "@enginekiln_cuda//:nvcc", allow_single_file = True),
    },
)
