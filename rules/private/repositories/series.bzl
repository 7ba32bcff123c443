"""A lane's patches, read before analysis because a wheel's file name depends on them."""

load(":download.bzl", "python_root", "run_python")

_READER = ["actions", "diff", "diff_reader", "series", "text"]

def series_target(ctx, name, folder):
    """Copies a folder of patches into the repository.

    Args:
      ctx: The repository's context.
      name: For the copy and its target.
      folder: Relative to the main workspace. If there is none, there are no patches.

    Returns:
      BUILD text for a patch_series.
    """
    for module in _READER:
        ctx.watch(python_root(ctx).get_child("enginekiln", module + ".py"))
    source = ctx.workspace_root.get_child(folder)
    ctx.watch(source)
    patch_set = "stock"
    if source.is_dir:
        for path in source.readdir(watch = "yes"):
            # Editors' swap files come and go, and are no reason to build again.
            if not path.basename.startswith(".") and path.exists and not path.is_dir:
                ctx.file("%s.d/%s" % (name, path.basename), ctx.read(path, watch = "yes"), legacy_utf8 = False, executable = False)
        if ctx.path(name + ".d").exists:
            patch_set = run_python(ctx, ["-m", "enginekiln.actions", "name_series", name + ".d"])
    return "patch_series(name = %r, srcs = glob([%r]), patch_set = %r, shown_as = %r)\n" % (name, name + ".d/*", patch_set, folder)

def build_file(ctx, rules, text):
    """Writes the repository's BUILD file, loading `rules`: a dict of file name to symbol."""
    loads = ["load(%r, %r)\n" % (str(Label("//rules/private:" + file)), symbol) for file, symbol in rules.items()]
    ctx.file("BUILD.bazel", "".join(loads) + 'package(default_visibility = ["//visibility:public"])\n' + text)

def _series_repository_impl(ctx):
    build_file(ctx, {"patch_series.bzl": "patch_series"}, series_target(ctx, "series", ctx.attr.patches))

series_repository = repository_rule(
    implementation = _series_repository_impl,
    attrs = {"patches": attr.string(mandatory = True)},
)
