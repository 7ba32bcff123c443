"""A lane's patched native sources, as cc targets for one architecture."""

load("//rules/private:declared.bzl", "declared")
load(":download.bzl", "abandon", "read_document", "try_python", "watch_python")
load(":series.bzl", "build_file", "watched_patches")

_RULES = {"cuda_library.bzl": "cuda_library", "engine_extension.bzl": "engine_extension"}

def _folder_of(ctx, repository):
    return ctx.path(Label(declared("@%s//:BUILD.bazel" % repository))).dirname

def _native_repository_impl(ctx):
    release = _folder_of(ctx, ctx.attr.lane + "_release")
    tools, compressor, libraries = [_folder_of(ctx, "enginekiln_" + name).get_child("site") for name in ["cmake", "compressor", "libraries"]]
    git = ctx.path(Label(declared("@enginekiln_git//:bin/git")))
    watch_python(ctx)
    lane = read_document(ctx, release.get_child("lane.json"))
    if not lane.get("sdist"):
        return ctx.file("BUILD.bazel", "[filegroup(name = n, visibility = ['//visibility:public']) for n in ['stale', 'possible']]")
    patches = ctx.workspace_root.get_child(ctx.attr.patches)
    for path in watched_patches(ctx, patches):
        ctx.watch(path)
    request = {
        "arch": ctx.attr.arch,
        "lane": ctx.attr.lane,
        "lock": str(release.get_child("lane.json")),
        "patches": str(patches),
        "root": "external/" + ctx.name,
        "sdist": str(release.get_child(lane["sdist"]["file"])),
        "tools": str(tools),
        "wheel": str(release.get_child(lane["wheel"]["file"])),
    }
    ctx.report_progress("Reading upstream's build files")
    result = try_python(ctx, ["-m", "enginekiln.build.native", json.encode(request)], [compressor, libraries], {"ENGINEKILN_GIT": str(git)})
    if result.return_code:
        return abandon(ctx, result.stderr.strip().removeprefix("error: "))
    return build_file(ctx, _RULES, ctx.read("targets.txt"))

native_repository = repository_rule(
    implementation = _native_repository_impl,
    attrs = {
        "arch": attr.string(mandatory = True),
        "lane": attr.string(mandatory = True),
        "patches": attr.string(mandatory = True),
    },
)
