"""Lists the lanes of a workspace, so that a new one needs no edit of its Bazel files."""

_LANES = """\
load({rules}, "engine_lane")

LANES = {names}

def engine_lanes():
    for name in LANES:
        if not native.existing_rule(name + ".x86_64.wheel"):
            engine_lane(name = name)
"""
_LETTERS = "abcdefghijklmnopqrstuvwxyz"

def _is_lane(file):
    """Accepts only the names that `enginekiln pin` does, which leaves out editors' copies."""
    stem = file.removesuffix(".json")
    return stem != file and file[0] in _LETTERS and not stem.strip(_LETTERS + "0123456789_")

def _lanes_repository_impl(ctx):
    folder = ctx.workspace_root.get_child("third_party/lanes")
    ctx.watch(folder)
    files = [path.basename for path in folder.readdir(watch = "yes")] if folder.is_dir else []
    names = sorted([file.removesuffix(".json") for file in files if _is_lane(file)])
    ctx.file("BUILD.bazel")
    ctx.file("lanes.bzl", _LANES.format(rules = repr(str(Label(":engine_lane.bzl"))), names = names))

lanes_repository = repository_rule(implementation = _lanes_repository_impl)
