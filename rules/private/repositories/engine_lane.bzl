"""The repositories of one lane. They are apart so that a patch edit downloads nothing."""

load("//rules/private:architectures.bzl", "ARCHITECTURES")
load("//rules/private:cpus.bzl", "CPUS", "lane_prefix")
load(":companions.bzl", "companions_repository")
load(":native.bzl", "native_repository")
load(":pinned_files.bzl", "pinned_files")
load(":ptx.bzl", "ptx_repository")
load(":release.bzl", "release_repository")
load(":series.bzl", "series_repository")

# As TORCH in enginekiln.steps.native.headers.
_WITH_HEADERS = ["torch", "nvidia-cublas", "nvidia-curand", "nvidia-cusolver", "nvidia-cusparse"]

def series_repositories(name, lane, cpu, patches):
    """Declares `<name>_series`, and the repositories of what it compiles.

    Args:
      name: Their prefix.
      lane: That of the lane's repositories.
      cpu: The lane's.
      patches: The folder, in the main workspace.
    """
    series_repository(name = name + "_series", prefix = name, patches = patches)
    for arch in ARCHITECTURES:
        for kind, everything in {"native": True, "reached": False}.items():
            native_repository(name = "%s_%s_%s" % (name, kind, arch), arch = arch, cpu = cpu, everything = everything, lane = lane, patches = patches)

def _repositories_for(name, cpu):
    prefix, patches = lane_prefix(name, cpu), "patches/" + name
    lock = "@%s_release//:lane.json" % prefix
    release_repository(name = prefix + "_release", lane = name, cpu = cpu)
    series_repositories(prefix, prefix, cpu, patches)
    companions_repository(name = prefix + "_companions", lane = name, cpu = cpu, patches = patches)
    pinned_files(name = prefix + "_wheels", lock = lock)
    pinned_files(name = prefix + "_torch", lock = lock, only = _WITH_HEADERS)
    ptx_repository(name = prefix + "_ptx", lane = prefix)

def engine_lane(name):
    """Declares the lane in `third_party/lanes/<name>.json`, with the patches in `patches/<name>`.

    Args:
      name: The lane's name. Give the same one to `engine_wheels` in a BUILD file.
    """
    for cpu in CPUS:
        _repositories_for(name, cpu)
