"""A lane's patched native sources, as a recipe and a target for each, for one architecture."""

load("//rules/private:cpus.bzl", "cpu_suffix")
load("//rules/private:declared.bzl", "declared")
load(":download.bzl", "abandon", "read_document", "try_python", "watch_python")
load(":release.bzl", "call")
load(":series.bzl", "build_file", "watched_patches")

_RULES = {"engine_extension.bzl": "engine_extension engine_extensions extension_object header_set"}

def folder_of(ctx, repository):
    return ctx.path(Label(declared("@%s//:BUILD.bazel" % repository))).dirname

def run_with_libraries(ctx, arguments):
    """Runs a module of enginekiln that reads wheels.

    Args:
      ctx: The repository's context.
      arguments: Python's own.

    Returns:
      What it printed, or None after abandoning the repository.
    """
    sites = [folder_of(ctx, "enginekiln_" + name).get_child("site") for name in ["compressor", "libraries"]]
    git = ctx.path(Label(declared("@enginekiln_git//:bin/git")))
    watch_python(ctx)
    result = try_python(ctx, arguments, sites, {"ENGINEKILN_GIT": str(git)})
    return abandon(ctx, result.stderr.strip().removeprefix("error: ")) if result.return_code else result.stdout

def _targets(ctx, described):
    gcc, text = "@enginekiln_gcc%s//:all" % cpu_suffix(ctx.attr.cpu), ""
    own = {"python": ["@enginekiln_python//:headers"], "torch": ["@%s_torch//:files" % ctx.attr.lane] + described.get("fixes", [])}
    for kind, locks in described.get("headers", {}).items():
        srcs = ["@enginekiln_%s_headers//:files" % lock for lock in locks] or own[kind]
        text += call("header_set", {"kind": kind, "name": kind, "srcs": srcs})
    extensions = described.get("extensions", {})
    for name, units in extensions.items():
        for unit in units:
            text += call("extension_object", unit | {"arch": ctx.attr.arch, "gcc": gcc, "recipe": unit["name"] + ".zip"})
        text += call("engine_extension", {"gcc": gcc, "link": name + ".json", "name": name, "objects": [unit["name"] for unit in units]})
    return text + call("engine_extensions", {"members": extensions.keys(), "name": "extensions"})

def _native_repository_impl(ctx):
    lock = folder_of(ctx, ctx.attr.lane + "_release").get_child("lane.json")
    if not read_document(ctx, lock).get("sdist"):
        return build_file(ctx, _RULES, _targets(ctx, {}))
    patches = ctx.workspace_root.get_child(ctx.attr.patches)
    for path in watched_patches(ctx, patches):
        ctx.watch(path)
    request = {
        "arch": ctx.attr.arch,
        "everything": "yes" if ctx.attr.everything else "",
        "lock": str(lock),
        "patches": str(patches),
        "tools": str(folder_of(ctx, "enginekiln_cmake").get_child("site")),
    }
    ctx.report_progress("Reading upstream's build files")
    if run_with_libraries(ctx, ["-m", "enginekiln.steps.native", json.encode(request)]) == None:
        return None
    return build_file(ctx, _RULES, _targets(ctx, json.decode(ctx.read("targets.json"))))

native_repository = repository_rule(
    implementation = _native_repository_impl,
    attrs = {
        "arch": attr.string(mandatory = True),
        "cpu": attr.string(mandatory = True),
        "everything": attr.bool(doc = "Whether it has every extension whole, and not only what the patches reach."),
        "lane": attr.string(mandatory = True),
        "patches": attr.string(mandatory = True),
    },
)
