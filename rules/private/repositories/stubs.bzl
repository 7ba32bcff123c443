"""Replaces the repositories that Bazel's cc rules would download from GitHub, and barely touch."""

def _forwarding(names):
    return "".join(["def %s(**kwargs):\n    native.%s(**kwargs)\n" % (name, name) for name in names])

_STUBS = {
    "bazel_skylib": {"bzl_library.bzl": "def bzl_library(**kwargs):\n    pass\n"},
    "remote_coverage_tools": {
        "BUILD.bazel": "[filegroup(name = n, visibility = ['//visibility:public']) for n in ['coverage_report_generator', 'lcov_merger']]",
    },
    "rules_cc": {
        "cc/BUILD.bazel": "",
        "cc/defs.bzl": _forwarding(["cc_binary", "cc_import", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"]),
    },
    "rules_python": {
        "python/BUILD.bazel": "",
        "python/defs.bzl": _forwarding(["py_binary", "py_library", "py_test"]),
    },
}

def _stub_impl(ctx):
    ctx.file("BUILD.bazel")
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)

_stub = repository_rule(implementation = _stub_impl, attrs = {"files": attr.string_dict()})

# buildifier: disable=unnamed-macro
def without_github():
    """Lets Bazel's cc rules work where GitHub cannot be reached. Call it last in WORKSPACE.

    It declares stubs for those of `rules_cc`, `rules_python`, `bazel_skylib` and
    `remote_coverage_tools` that the workspace has not declared. Only `cuda_library` needs them.
    """
    for name, files in _STUBS.items():
        if not native.existing_rule(name):
            _stub(name = name, files = files)
