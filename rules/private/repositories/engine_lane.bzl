"""The repositories of one lane. They are apart so that a patch edit downloads nothing."""

load("//rules/private:architectures.bzl", "ARCHITECTURES")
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

def engine_lane(name):
    """Declares the lane in `third_party/lanes/<name>.json`, with the patches in `patches/<name>`.

    Args:
      name: The lane's name. Give the same one to `engine_wheels` in a BUILD file.
    """
    lane, patches = "third_party/lanes/%s.json" % name, "patches/" + name
    release_repository(name = name + "_release", lane = lane)
    series_repository(name = name + "_series", lane = name, patches = patches)
    companions_repository(name = name + "_companions", lane = lane, lane_name = name, patches = patches)
    pinned_files(name = name + "_wheels", lock = "@%s_release//:lane.json" % name)
    python_packages(
        name = name + "_torch",
        lock = "@%s_release//:lane.json" % name,
        only = _WITH_HEADERS,
        prefixes = ["torch/include/", "nvidia/cu13/include/"],
        extra_build = _TORCH,
    )
    python_packages(
        name = name + "_curand",
        lock = "@%s_release//:lane.json" % name,
        only = ["nvidia-curand"],
        prefixes = ["nvidia/cu13/include/"],
        extra_build = _CURAND,
    )
    for arch in ARCHITECTURES:
        native_repository(name = "%s_native_%s" % (name, arch), arch = arch, lane = name, patches = patches)
