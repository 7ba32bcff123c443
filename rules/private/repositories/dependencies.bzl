"""The pinned tools that the rules run."""

load(":conda_tool.bzl", "conda_tool")
load(":gcc.bzl", "gcc_repository")
load(":python_packages.bzl", "python_packages")
load(":python_runtime.bzl", "python_runtime")
load(":stand_in.bzl", "stand_in")

def _lock(name):
    return Label("//third_party:toolchains/%s.json" % name)

def _forwarding(names):
    return "".join(["def %s(**kwargs):\n    native.%s(**kwargs)\n" % (name, name) for name in names])

_STAND_INS = {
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

_CUDA = """
filegroup(name = "nvcc", srcs = ["site/nvidia/cu13/bin/nvcc"])
filegroup(name = "compiler", srcs = glob(["site/nvidia/cu13/bin/**", "site/nvidia/cu13/nvvm/bin/*", "site/nvidia/cu13/nvvm/libdevice/*"]))

cc_library(
    name = "headers",
    hdrs = glob(["site/nvidia/cu13/include/**"]),
    includes = ["site/nvidia/cu13/include", "site/nvidia/cu13/include/cccl"],
)

# Static, so that a library works whichever CUDA version its host program brings.
cc_library(
    name = "runtime",
    srcs = ["site/nvidia/cu13/lib/libcudart_static.a"],
    linkopts = ["-ldl", "-lpthread", "-lrt"],
    linkstatic = True,
    deps = [":headers"],
)
"""

_TORCH_ABI = """
cc_library(name = "headers", hdrs = glob(["site/torch/include/**"]), includes = ["site/torch/include"])
"""

# buildifier: disable=unnamed-macro
def enginekiln_dependencies():
    """Declares the tools. None is fetched until a target needs it."""
    python_runtime(name = "enginekiln_python", lock = _lock("python"))
    conda_tool(name = "enginekiln_git", lock = _lock("git"), program = "bin/git")
    python_packages(name = "enginekiln_compressor", lock = _lock("compressor"))
    python_packages(name = "enginekiln_cli", lock = _lock("cli"))
    gcc_repository(name = "enginekiln_gcc", lock = _lock("gcc"))
    native.register_toolchains(str(Label("//rules/private:gcc")))
    python_packages(name = "enginekiln_cuda", lock = _lock("cuda"), extra_build = _CUDA)
    python_packages(
        name = "enginekiln_torch_abi",
        lock = Label("//third_party:lanes/vllm.json"),
        only = ["torch"],
        prefixes = ["torch/include/torch/" + folder for folder in ["csrc/stable/", "csrc/inductor/aoti_torch/", "headeronly/"]],
        extra_build = _TORCH_ABI,
    )
    for name, files in _STAND_INS.items():
        if not native.existing_rule(name):
            stand_in(name = name, files = files)
