"""The repositories of one lane. They are apart so that a patch edit downloads nothing."""

load("//rules/private:architectures.bzl", "ARCHITECTURES")
load("//rules/private:cpus.bzl", "CPUS", "lane_prefix")
load(":companions.bzl", "companions_repository")
load(":native.bzl", "native_repository")
load(":pinned_files.bzl", "pinned_files")
load(":python_packages.bzl", "python_packages")
load(":release.bzl", "release_repository")
load(":series.bzl", "series_repository")

# torch's headers include those of these libraries.
_WITH_HEADERS = ["torch", "nvidia-cublas", "nvidia-cusolver", "nvidia-cusparse"]
_TORCH = """
cc_library(
    name = "headers",
    textual_hdrs = glob(["site/**"]),
    includes = ["site/torch/include", "site/torch/include/torch/csrc/api/include", "site/nvidia/cu13/include"],
    deps = ["@enginekiln_cuda//:headers", "@enginekiln_python//:cc_headers"],
)
"""
_CURAND = 'cc_library(name = "headers", textual_hdrs = glob(["site/**"]), includes = ["site/nvidia/cu13/include"])'

def _repositories_for(name, cpu):
    prefix, patches = lane_prefix(name, cpu), "patches/" + name
    lock = "@%s_release//:lane.json" % prefix
    release_repository(name = prefix + "_release", lane = name, cpu = cpu)
    series_repository(name = prefix + "_series", lane = prefix, patches = patches)
    companions_repository(name = prefix + "_companions", lane = name, cpu = cpu, patches = patches)
    pinned_files(name = prefix + "_wheels", lock = lock)
    python_packages(
        name = prefix + "_torch",
        lock = lock,
        only = _WITH_HEADERS,
        prefixes = ["torch/include/", "nvidia/cu13/include/"],
        extra_build = _TORCH,
    )
    python_packages(
        name = prefix + "_curand",
        lock = lock,
        only = ["nvidia-curand"],
        prefixes = ["nvidia/cu13/include/"],
        extra_build = _CURAND,
    )
    for arch in ARCHITECTURES:
        native_repository(name = "%s_native_%s" % (prefix, arch), arch = arch, lane = prefix, patches = patches)

def engine_lane(name):
    """Declares the lane in `third_party/lanes/<name>.json`, with the patches in `patches/<name>`.

    Args:
      name: The lane's name. Give the same one to `engine_wheels` in a BUILD file.
    """
    for cpu in CPUS:
        _repositories_for(name, cpu)
