"""The modules that a package would compile at start-up, one action each."""

load(":archs_flag.bzl", "ARCH_ATTRS", "archs_of")
load(":providers.bzl", "ModulesInfo", "PlanInfo")
load(":recipe.bzl", "RECIPE_ATTRS", "compile_recipe")
load(":run_action.bzl", "ACTION_ATTRS", "run_action", "target_text", "wheel_version")

def _one_source(_os, _inputs):
    return {"cpu": 1, "memory": 2048}

def _many_sources(_os, _inputs):
    """As PARALLEL_COMPILES in enginekiln.steps.compiler."""
    return {"cpu": 4, "memory": 8192}

def _compile(ctx, recipe, headers, stem, resource_set):
    library = ctx.actions.declare_file("%s/%s.so" % (ctx.label.name, stem))
    compile_recipe(
        ctx,
        recipe,
        [headers],
        library,
        mnemonic = "CompileModule",
        progress_message = "Compiling %s for %s" % (stem.partition(".")[0], archs_of(ctx)),
        resource_set = resource_set,
    )
    return library

def _prebuilt_modules_impl(ctx):
    plan = ctx.attr.plan[PlanInfo]
    upstream, target = plan.upstream, target_text(plan.target, archs_of(ctx))
    index, headers = [ctx.actions.declare_file("%s/%s" % (ctx.label.name, name)) for name in ["index.json", "headers.zip"]]
    recipes = [ctx.actions.declare_file("%s/%s.zip" % (ctx.label.name, stem)) for stem in ctx.attr.stems]

    # An edit repeats this step, and the compiles only of those recipes that it changes.
    sources = [upstream, plan.overlay] + ctx.files.tools
    run_action(
        ctx,
        ["describe_modules", ctx.attr.modules, target, index.dirname] + sources,
        inputs = sources,
        outputs = [index, headers] + recipes,
        mnemonic = "DescribeModules",
        progress_message = "Reading how %s compiles its modules" % upstream.basename,
    )
    resource_set = _many_sources if ctx.attr.many_sources else _one_source
    libraries = [_compile(ctx, recipe, headers, stem, resource_set) for recipe, stem in zip(recipes, ctx.attr.stems)]
    version = wheel_version(upstream, archs_of(ctx), plan.patch_set)
    name = ctx.attr.own_wheel.format(version = version) or "modules.zip"
    packed = ctx.actions.declare_file("%s/%s" % (ctx.label.name, name))
    run_action(
        ctx,
        ["pack_modules", upstream.basename.partition("-")[0], index, target, packed],
        inputs = [index] + libraries,
        outputs = [packed],
        mnemonic = "PackModules",
        progress_message = "Compressing the modules of " + upstream.basename,
    )
    return [DefaultInfo(files = depset([packed])), ModulesInfo(suffix = ctx.attr.suffix)]

prebuilt_modules = rule(
    implementation = _prebuilt_modules_impl,
    doc = "Files for the package's wheel or, with `own_wheel`, a wheel of their own.",
    attrs = ACTION_ATTRS | ARCH_ATTRS | RECIPE_ATTRS | {
        "modules": attr.string(mandatory = True, doc = "As enginekiln.steps.prebuilt.choice prints them."),
        "many_sources": attr.bool(),
        "own_wheel": attr.string(doc = "Its name, with `{version}` in it."),
        "plan": attr.label(providers = [PlanInfo], mandatory = True),
        "stems": attr.string_list(mandatory = True),
        "suffix": attr.string(mandatory = True),
        "tools": attr.label_list(allow_files = [".whl"]),
    },
)
