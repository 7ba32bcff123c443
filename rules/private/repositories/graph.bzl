"""The repository rule that has enginekiln write part of a lane's build graph as targets."""

load("//rules/private:architectures.bzl", "extra_archs")
load("//rules/private:cpus.bzl", "CPUS")
load("//rules/private:declared.bzl", "declared")
load(":download.bzl", "abandon", "host_python", "python_root", "try_python")

_DEEPEST_PACKAGE = 4
_NOT_IMPORTED = ["__pycache__", "cli", "doctor", "executor", "importer", "serving", "workspace"]

def _watch_enginekiln(ctx):
    """Runs the rule again when enginekiln's code or its tools' locks change."""
    ctx.watch_tree(ctx.path(Label("//third_party:toolchains/python.json")).dirname)
    waiting = [python_root(ctx).get_child("enginekiln")]
    for _ in range(_DEEPEST_PACKAGE):
        # Not the listing: __pycache__ comes and goes, and a new module needs an edit to import it.
        paths = [path for folder in waiting for path in folder.readdir(watch = "no")]
        for path in paths:
            if path.basename.endswith((".py", ".bzl", ".cmake")):
                ctx.watch(path)
        waiting = [path for path in paths if path.basename not in _NOT_IMPORTED and path.is_dir]

def _watch_folder(ctx, folder):
    ctx.watch(folder)
    for path in folder.readdir(watch = "yes") if folder.is_dir else []:
        # Editors' swap files change all the time, and are no reason to run again.
        if not path.basename.startswith("."):
            (ctx.watch_tree if path.is_dir else ctx.watch)(path)

def _watch_subject(ctx, root, subject):
    """Runs the rule again when the lane's locks or its patches change, or the recipe does."""
    name = subject["name"]
    recipes = [root.get_child("recipes", name + extension) for extension in [".yaml", ".yml"]]
    for path in recipes + [root.get_child("third_party/lanes", folder, name + ".json") for folder in [""] + CPUS]:
        ctx.watch(path)

    # Only Python can read which lane a recipe has, and a file must be watched before it is read.
    is_recipe = any([path.exists for path in recipes])
    for folder in ["recipes", "third_party/lanes", "patches"] if is_recipe else [subject["patches"] or "patches/" + name]:
        _watch_folder(ctx, root.get_child(folder))

def _folder_of(ctx, tool):
    return ctx.path(Label(declared("@enginekiln_%s//:BUILD.bazel" % tool))).dirname

def _graph_repository_impl(ctx):
    root = ctx.path(ctx.attr.workspace).dirname if ctx.attr.workspace else ctx.workspace_root
    sites = [_folder_of(ctx, name).get_child("site") for name in ["compressor", "graph_libraries", "libraries"]]
    variables = {"ENGINEKILN_GIT": str(_folder_of(ctx, "git").get_child("bin/git")), "ENGINEKILN_HOST_PYTHON": host_python(ctx)}
    _watch_enginekiln(ctx)
    _watch_subject(ctx, root, json.decode(ctx.attr.subjects[-1]))
    flags = ["--cpu=" + ctx.attr.cpu] + ["--subjects=" + subject for subject in ctx.attr.subjects]
    flags += ["--variants=" + variant for variant in ctx.attr.variants]
    flags += ["--extra_archs=" + arch for arch in extra_archs(ctx)]
    flags += ["--rules=%s" % Label("//rules/private:step.bzl"), "--out=%s" % ctx.path(".")]
    ctx.file("BUILD.bazel")
    result = try_python(ctx, ["-m", "enginekiln.bazel", "bazel.repository.write_repository"] + flags, sites, variables, root)
    if result.return_code:
        abandon(ctx, result.stderr.strip(), prefix = "")
        return
    for path in json.decode(result.stdout):
        (ctx.watch_tree if ctx.path(path).is_dir else ctx.watch)(path)

graph_repository = repository_rule(
    implementation = _graph_repository_impl,
    doc = "The attributes are the arguments of enginekiln.bazel.repository.write_repository.",
    attrs = {
        "cpu": attr.string(mandatory = True),
        "subjects": attr.string_list(mandatory = True),
        "variants": attr.string_list(mandatory = True),
        "workspace": attr.label(doc = "A file at the top of the folder that has the lane. By default, that is the main workspace."),
    },
)
