"""Lists the lanes and recipes of a workspace, so that a new one needs no edit of its Bazel files.

The repository also holds the variables GPU_PROPERTIES and EXTRA_ARCHS, which macros cannot read themselves.
"""

load("//rules/private:architectures.bzl", "extra_archs")
load(":download.bzl", "abandon")

_LANES = """\
load({rules}, "declare_all", "declared_bases")

RECIPES = {recipes}
LANES = {lanes} + RECIPES

def engine_lanes():
    declared = declared_bases()
    declare_all({{name: "" for name in LANES}} | declared, RECIPES, declared)
"""
_LETTERS = "abcdefghijklmnopqrstuvwxyz"

def _names(ctx, folder, extensions, punctuation):
    """Lists the files whose names the command line accepts too, which leaves out editors' copies."""
    path = ctx.workspace_root.get_child(folder)
    ctx.watch(path)
    files = [file.basename.rpartition(".") for file in path.readdir(watch = "yes")] if path.is_dir else []
    stems = [stem for stem, _, extension in files if stem and extension in extensions]
    return sorted({stem: None for stem in stems if stem[0] in _LETTERS and not stem.strip(_LETTERS + "0123456789" + punctuation)})

def _properties(text):
    """Reads `NAME=VALUE,NAME=VALUE` into a dict. Returns None if that is malformed, or repeats a name."""
    pairs = [[part.strip() for part in pair.split("=", 1)] for pair in text.split(",")]
    properties = dict([pair for pair in pairs if len(pair) == 2 and pair[0]])
    return properties if len(properties) == len(pairs) else None

def _lanes_repository_impl(ctx):
    properties = _properties(ctx.getenv("GPU_PROPERTIES") or "gpu={arch}")
    if not properties:
        abandon(ctx, "cannot read GPU_PROPERTIES. Give each property once, as in Pool=gpu-{arch},OSFamily=linux")
        return
    lanes = _names(ctx, "third_party/lanes", ["json"], "_")

    # For a recipe with a lane's name, that lane's targets report the clash.
    recipes = [name for name in _names(ctx, "recipes", ["yaml", "yml"], "_.-") if name not in lanes]
    groups = []
    for name in recipes:
        files = ["recipes/%s.%s" % (name, extension) for extension in ["yaml", "yml", "lock"]]
        files = [file for file in files if ctx.workspace_root.get_child(file).exists]
        for file in files:
            ctx.symlink(ctx.workspace_root.get_child(file), file)
        groups.append("filegroup(name = %r, srcs = %r, visibility = ['//visibility:public'])\n" % (name + ".recipe", files))
    ctx.file("BUILD.bazel", "".join(groups))
    ctx.file("architectures.bzl", "EXTRA_ARCHS = %r\n" % extra_archs(ctx))
    ctx.file("executor.bzl", "GPU_PROPERTIES = %r\n" % properties)
    ctx.file("lanes.bzl", _LANES.format(rules = repr(str(Label(":engine_lane.bzl"))), lanes = lanes, recipes = recipes))

lanes_repository = repository_rule(implementation = _lanes_repository_impl)
