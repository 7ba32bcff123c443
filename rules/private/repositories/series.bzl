"""A lane's patches, read before analysis because a wheel's file name depends on them."""

load("//rules/private:architectures.bzl", "ARCHITECTURES")
load(":download.bzl", "run_python", "watch_python")

def watched_patches(ctx, folder):
    """The files of a folder of patches, which need not exist."""
    ctx.watch(folder)
    entries = folder.readdir(watch = "yes") if folder.is_dir else []

    # Editors' swap files come and go, and are no reason to build again.
    return [path for path in entries if not path.basename.startswith(".") and path.exists and not path.is_dir]

def series_target(ctx, name, folder, compiles = False):
    """Copies a folder of patches into the repository.

    Args:
      ctx: The repository's context.
      name: For the copy and its target.
      folder: Relative to the main workspace. If there is none, there are no patches.
      compiles: Whether the package's native sources can be compiled.

    Returns:
      BUILD text for a patch_series, and whether a patch changes native sources.
    """
    watch_python(ctx)
    original = ctx.workspace_root.get_child(folder)
    for path in watched_patches(ctx, original):
        ctx.file("%s.d/%s" % (name, path.basename), ctx.read(path, watch = "yes"), legacy_utf8 = False, executable = False)
    words = ["stock"]
    if original.is_dir:
        for path in original.readdir(watch = "no"):
            if path.is_dir and not path.basename.startswith("."):
                ctx.watch_tree(path)
        words = run_python(ctx, ["-m", "enginekiln.bazel.actions", "name_series", name + ".d", original]).split(" ")
    cmake = "@enginekiln_cmake//:packages" if compiles and "native" in words else None
    text = "patch_series(name = %r, srcs = glob([%r]), cmake = %r, patch_set = %r, shown_as = %r)\n"
    return text % (name, name + ".d/**", cmake, words[0], folder), bool(cmake)

def build_file(ctx, rules, text):
    """Writes the repository's BUILD file, loading `rules`: a dict of file name to symbols, with spaces between them."""
    loads = ["load(%r, %r)\n" % (str(Label("//rules/private:" + file)), symbol) for file, symbols in rules.items() for symbol in symbols.split(" ")]
    ctx.file("BUILD.bazel", "".join(loads) + 'package(default_visibility = ["//visibility:public"])\n' + text)

def _series_repository_impl(ctx):
    text, is_native = series_target(ctx, "series", ctx.attr.patches, compiles = True)

    # Only a build that compiles fetches the sources and the compilers.
    for arch in ARCHITECTURES:
        every, reached = ["@%s_%s_%s//:extensions" % (ctx.attr.prefix, kind, arch) for kind in ["native", "reached"]]
        choices = {
            str(Label("//rules/private:compiles_all")): every,
            "//conditions:default": reached if is_native else ":none",
        }
        text += "alias(name = %r, actual = select(%r))\n" % ("extensions_" + arch, choices)
    rules = {"engine_extension.bzl": "engine_extensions", "patch_series.bzl": "patch_series"}
    build_file(ctx, rules, text + 'engine_extensions(name = "none")\n')

series_repository = repository_rule(
    implementation = _series_repository_impl,
    attrs = {"patches": attr.string(mandatory = True), "prefix": attr.string(mandatory = True)},
)
