"""Declares the repositories of the pinned tools that the rules run."""

load("//rules/private:cpus.bzl", "CPUS", "cpu_suffix")
load(":bazel_version.bzl", "require_supported_bazel")
load(":cc_toolchains.bzl", "cc_toolchains")
load(":conda_tool.bzl", "conda_tool")
load(":gcc.bzl", "gcc_repository")
load(":lanes.bzl", "lanes_repository")
load(":python_packages.bzl", "python_packages")
load(":python_runtime.bzl", "python_runtime")
load(":stand_in.bzl", "stand_in")

def _lock(name):
    return Label("//third_party:toolchains/%s.json" % name)

_CUDA = """
load("@enginekiln_rules_cc//cc:defs.bzl", "cc_library")

filegroup(name = "nvcc", srcs = ["site/nvidia/cu13/bin/nvcc"])
filegroup(name = "compiler", srcs = glob(["site/nvidia/cu13/bin/**", "site/nvidia/cu13/nvvm/bin/*", "site/nvidia/cu13/nvvm/libdevice/*"]))
filegroup(name = "toolkit", srcs = [":compiler"] + glob(["site/nvidia/cu13/include/**"]))

cc_library(
    name = "headers",
    hdrs = glob(["site/nvidia/cu13/include/**"]),
    includes = ["site/nvidia/cu13/include", "site/nvidia/cu13/include/cccl"],
)

alias(name = "static_runtime", actual = select({"@platforms//cpu:" + cpu: repository + "//:static_runtime" for cpu, repository in %r.items()}))

# Static, so that a library works whichever CUDA version its host program brings.
cc_library(
    name = "runtime",
    srcs = [":static_runtime"],
    linkopts = ["-ldl", "-lpthread", "-lrt"],
    linkstatic = True,
    deps = [":headers"],
)
""" % {cpu: "@enginekiln_cudart" + cpu_suffix(cpu) for cpu in CPUS}

_CUDART = """
filegroup(name = "static_runtime", srcs = ["site/nvidia/cu13/lib/libcudart_static.a"])
"""

_TORCH_ABI = """
load("@enginekiln_rules_cc//cc:defs.bzl", "cc_library")

cc_library(name = "headers", hdrs = glob(["site/torch/include/**"]), includes = ["site/torch/include"])
"""

_PTX = 'filegroup(name = "programs", srcs = glob(["site/nvidia/cu13/bin/*"]))'

def tool_repositories():
    """Declares every tool's repository, for WORKSPACE and for the module extension alike."""
    python_runtime(name = "enginekiln_python", lock = _lock("python"))
    conda_tool(name = "enginekiln_git", lock = _lock("git"), program = "bin/git")
    conda_tool(name = "enginekiln_zstd", lock = _lock("zstd"), program = "bin/zstd")

    # libdeflate, which compresses wheels, and the other Python packages that the steps import.
    python_packages(name = "enginekiln_compressor", lock = _lock("compressor"))
    python_packages(
        name = "enginekiln_libraries",
        lock = _lock("libraries"),
        # Each file makes every action's sandbox slower to set up.
        prefixes = ["auditwheel/__init__.py", "auditwheel/policy/manylinux-policy.json", "elftools/", "installer/", "packaging/", "zstandard/__init__.py", "zstandard/backend_c."],
    )

    # Writing a lane's graph also reads recipes, and downloads what is not in the cache yet.
    python_packages(
        name = "enginekiln_graph_libraries",
        lock = _lock("cli"),
        only = ["certifi", "charset-normalizer", "idna", "requests", "ruamel-yaml", "truststore", "urllib3"],
    )
    python_packages(name = "enginekiln_cli", lock = _lock("cli"))
    for cpu in CPUS:
        gcc = "gcc" + cpu_suffix(cpu)
        gcc_repository(name = "enginekiln_" + gcc, cpu = cpu, lock = _lock(gcc))
        python_packages(
            name = "enginekiln_cudart" + cpu_suffix(cpu),
            cpu = cpu,
            lock = _lock("cuda"),
            only = ["nvidia-cuda-runtime"],
            prefixes = ["nvidia/cu13/lib/"],
            extra_build = _CUDART,
        )
    cc_toolchains(name = "enginekiln_cc_toolchains")
    python_packages(name = "enginekiln_cuda", lock = _lock("cuda"), extra_build = _CUDA)

    # The headers of torch's stable ABI, for `cuda_library`. Any recent lane's torch would do.
    python_packages(
        name = "enginekiln_torch_abi",
        lock = Label("//third_party:lanes/vllm.json"),
        only = ["torch"],
        prefixes = ["torch/include/torch/" + folder for folder in ["csrc/stable/", "csrc/inductor/aoti_torch/", "headeronly/"]],
        extra_build = _TORCH_ABI,
    )
    python_packages(name = "enginekiln_cmake", lock = _lock("cmake"), extra_build = 'exports_files(["site/cmake/data/bin/cmake"])')
    python_packages(
        name = "enginekiln_ptx",
        lock = _lock("ptx"),
        prefixes = ["nvidia/cu13/bin/" + program for program in ["cuobjdump", "fatbinary", "ptxas"]],
        extra_build = _PTX,
    )
    lanes_repository(name = "enginekiln_lanes")

# buildifier: disable=unnamed-macro
def enginekiln_dependencies():
    """Declares the tools, each of which is fetched only when a target needs it.

    It also declares `@enginekiln_lanes//:lanes.bzl`. There, `LANES` names the files of
    `third_party/lanes` and of `recipes`, `RECIPES` names the latter alone, and `engine_lanes()`
    declares each one's repositories as `engine_lane` does.
    """
    require_supported_bazel()
    tool_repositories()

    # Every Bazel that reads WORKSPACE has the C++ rules built in, so they need no download.
    stand_in(name = "enginekiln_rules_cc", module = "rules_cc")
    native.register_toolchains(str(Label("//rules/private:all")), "@enginekiln_cc_toolchains//:all")
