"""pytest under Bazel."""

load("//rules/private:python.bzl", "python_binary", "python_test")

# For `support.images`.
IMAGE_TOOLS = [
    "@enginekiln_pinned_%s//:files" % name
    for name in ["bootstrap", "crane", "image", "image_tools", "python", "skopeo", "system", "zstd"]
]

COMPILERS = ["@enginekiln_pinned_%s//:files" % name for name in ["bootstrap", "cmake", "cuda", "gcc", "ptx", "python"]]

def pinned_variable(labels):
    return {"PINNED": " ".join(["$(rootpaths %s)" % label for label in labels])}

def _pytest(rule, name, srcs, deps, data, files, env, **kwargs):
    rule(
        name = name,
        srcs = srcs,
        module = "pytest",
        arguments = ["-ra", "--config-file=$(rootpath //:pyproject.toml)"] +
                    ["$(rootpath %s)" % src for src in srcs if "test_" in src],
        data = ["//:pyproject.toml"] + data + files.values(),
        env = env | {key: "$(rlocationpath %s)" % label for key, label in files.items()},
        deps = ["//tests:support"] + deps,
        testonly = True,
        **kwargs
    )

def pytest_test(name, srcs, deps = [], data = [], files = {}, env = {}, **kwargs):
    """Runs the `test_*.py` among `srcs`.

    Args:
      name: The test's name.
      srcs: Test files and their conftest.
      deps: Python libraries.
      data: Other files.
      files: Variable name to label, for `support.runfiles.runfile`.
      env: Other variables.
      **kwargs: Common attributes.
    """
    _pytest(python_test, name, srcs, deps, data, files, env, **kwargs)

def pytest_binary(name, srcs, deps = [], data = [], files = {}, env = {}, **kwargs):
    """For tests that run Bazel themselves or use the network, through `bazel run`."""
    _pytest(python_binary, name, srcs, deps, data, files, env, **kwargs)

# buildifier: disable=unnamed-macro
def package_tests(exclude, slow):
    """Declares `<layer>_test` for each folder of `package`, and a target for each command's file.

    Args:
      exclude: The files that have targets of their own.
      slow: The targets that go into the suite `slow_commands`, and not into `cpu`.
    """
    native.test_suite(name = "slow_commands", tags = ["manual"], tests = slow)
    groups = {}
    for path in native.glob(["package/*/test_*.py"], exclude = exclude):
        _, layer, file = path.split("/")
        name = "commands_" + file.removeprefix("test_").removesuffix(".py") if layer == "commands" else layer
        groups.setdefault(name, []).append(path)
    for name, srcs in groups.items():
        # For `support.attestation`. Not in every test, where they would hide an engine's protobuf.
        validates = name.startswith(("commands_attestation", "commands_image"))
        pinned = IMAGE_TOOLS if name.startswith(("commands_image", "commands_warm")) else []
        if name == "commands_init_workflow":
            pinned = ["@enginekiln_pinned_%s//:files" % tool for tool in ["actionlint", "bootstrap"]]
        pytest_test(
            name = name + "_test",
            size = "large",
            srcs = srcs,
            data = ["@enginekiln_bubblewrap//:files", "@enginekiln_strace//:files"] + pinned,
            env = pinned_variable(pinned),
            files = {"BWRAP": "@enginekiln_bubblewrap//:program", "STRACE": "@enginekiln_strace//:program"},
            tags = ["manual" if name + "_test" in slow else "cpu"],
            deps = ["//python:enginekiln", "@enginekiln_bootstrap//:packages"] +
                   (["@enginekiln_validators//:packages"] if validates else []),
        )

def patch_tests(lane, srcs):
    """Runs behaviour tests on a lane's wheel, and checks that they fail on upstream's.

    Args:
      lane: The lane whose runtime is `@engine_runtime`.
      srcs: The test files.
    """
    for name, wheel in {"patched": "//:%s_wheel_sm120", "stock": "@upstream_%s_wheel//:files"}.items():
        pytest_test(
            name = "%s_%s" % (lane, name),
            srcs = ["patches/conftest.py"] + srcs,
            files = {"ENGINE_WHEEL": wheel % lane},
            env = {"ENGINE_STATE": name},
            deps = ["@engine_runtime//:packages"],
            size = "large",
            tags = ["cpu"],
        )
