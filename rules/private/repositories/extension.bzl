"""Declares under Bzlmod what WORKSPACE does, by the same macros."""

load("@enginekiln_lanes//:lanes.bzl", "LANES")
load(":dependencies.bzl", "tool_repositories")
load(":engine_lane.bzl", "engine_lane")

def _lanes_of(module):
    names = [tag.name for tag in module.tags.engine_lane]
    if not module.is_root and (names or module.tags.engine_lanes):
        fail("the module %s declares lanes, which only the root module can. In its MODULE.bazel, give use_extension `dev_dependency = True`." % module.name)
    for name in names:
        if not name[:1].isalpha() or not name.replace("_", "").replace("-", "").isalnum():
            fail("%r cannot name a lane. Give engine_lane the NAME of third_party/lanes/NAME.json: a letter, then letters, digits, `_` and `-`." % name)
    return names + (LANES if module.tags.engine_lanes else [])

def _enginekiln_impl(ctx):
    tool_repositories()
    for name in {name: None for module in ctx.modules for name in _lanes_of(module)}:
        engine_lane(name = name)

    # The locks pin every file, so MODULE.bazel.lock need not.
    return ctx.extension_metadata(reproducible = True)

enginekiln = module_extension(
    implementation = _enginekiln_impl,
    doc = "Declares the tools and the root module's lanes. `engine_wheels` and `cuda_library` find them with no `use_repo`. Import `enginekiln_lanes` for its `LANES`.",
    tag_classes = {
        "engine_lane": tag_class(
            doc = "With `name`, declares that lane, as `engine_lane` does.",
            attrs = {"name": attr.string(mandatory = True)},
        ),
        "engine_lanes": tag_class(doc = "Declares each lane of `third_party/lanes`."),
    },
)
