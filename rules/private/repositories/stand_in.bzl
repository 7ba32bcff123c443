"""Replaces a repository that Bazel would download for itself, and that we barely touch."""

def _stand_in_impl(ctx):
    ctx.file("BUILD.bazel")
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)

stand_in = repository_rule(implementation = _stand_in_impl, attrs = {"files": attr.string_dict()})
