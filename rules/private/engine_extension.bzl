"""One of vLLM's extension modules: an action for each source, and one that links them."""

load(":memory.bzl", "MEMORY")
load(":providers.bzl", "ExtensionInfo", "ExtensionsInfo")
load(":recipe.bzl", "RECIPE_ATTRS", "compile_recipe")
load(":run_action.bzl", "ACTION_ATTRS", "holds_a_library", "run_action")

def _header_set_impl(ctx):
    packed = ctx.actions.declare_file(ctx.label.name + ".zip")
    run_action(
        ctx,
        ["pack_headers", ctx.attr.kind, packed] + [file for file in ctx.files.srcs if file.extension in ("whl", "patch")],
        inputs = ctx.files.srcs,
        outputs = [packed],
        mnemonic = "PackHeaders",
        progress_message = "Packing the headers of " + ctx.attr.kind,
    )
    return [DefaultInfo(files = depset([packed]))]

header_set = rule(
    implementation = _header_set_impl,
    attrs = ACTION_ATTRS | {
        "kind": attr.string(mandatory = True, doc = "As in enginekiln.steps.native.headers."),
        "srcs": attr.label_list(allow_files = True),
    },
)

def _extension_object_impl(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".o")
    compile_recipe(
        ctx,
        ctx.file.recipe,
        ctx.files.headers,
        out,
        mnemonic = "CudaCompile",
        progress_message = "Compiling %s for %s" % (ctx.attr.source.replace("%", ""), ctx.attr.arch),
        resource_set = MEMORY[ctx.attr.memory_gb],
        execution_requirements = {"resources:memory:%d" % (1024 * ctx.attr.memory_gb): ""},
    )
    return [DefaultInfo(files = depset([out]))]

extension_object = rule(
    implementation = _extension_object_impl,
    attrs = ACTION_ATTRS | RECIPE_ATTRS | {
        "arch": attr.string(mandatory = True),
        "headers": attr.label_list(),
        "memory_gb": attr.int(values = [4, 12], mandatory = True),
        "recipe": attr.label(allow_single_file = True, mandatory = True),
        "source": attr.string(mandatory = True),
    },
)

def _engine_extension_impl(ctx):
    gcc = ctx.attr.gcc
    info = ExtensionInfo(gcc = gcc.files, gcc_folder = gcc.label.workspace_root, link = ctx.file.link, objects = ctx.files.objects)
    return [DefaultInfo(files = depset(ctx.files.objects)), info]

engine_extension = rule(
    implementation = _engine_extension_impl,
    attrs = {
        "gcc": attr.label(mandatory = True),
        "link": attr.label(allow_single_file = True, mandatory = True),
        "objects": attr.label_list(),
    },
)

def _extensions_impl(ctx):
    return [ExtensionsInfo(extensions = [each[ExtensionInfo] for each in ctx.attr.members])]

engine_extensions = rule(implementation = _extensions_impl, attrs = {"members": attr.label_list(providers = [ExtensionInfo])})

def link_extension(ctx, extension, pruned, target):
    """Gives the extension's files for the wheel.

    Args:
      ctx: Of a rule that has ACTION_ATTRS.
      extension: An ExtensionInfo.
      pruned: The wheel that has the library to join it to.
      target: As `target_text` gives it.

    Returns:
      A File.
    """
    name = extension.link.basename.removesuffix(".json")
    packed = ctx.actions.declare_file("%s.d/%s.zip" % (ctx.label.name, name))
    inputs = [extension.link, pruned] + extension.objects
    run_action(
        ctx,
        ["link_extension", target, extension.gcc_folder, packed] + inputs,
        inputs = depset(inputs, transitive = [extension.gcc]),
        outputs = [packed],
        mnemonic = "LinkExtension",
        progress_message = "Linking " + name,
        resource_set = holds_a_library,
    )
    return packed
