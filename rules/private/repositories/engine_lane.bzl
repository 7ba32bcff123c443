"""The repositories of one lane. They are apart so that a patch edit downloads nothing."""

load(":companions.bzl", "companions_repository")
load(":release.bzl", "release_repository")
load(":series.bzl", "series_repository")

def engine_lane(name):
    """Declares the lane in `third_party/lanes/<name>.json`, with the patches in `patches/<name>`.

    Args:
      name: The lane's name. Give the same one to `engine_wheels` in a BUILD file.
    """
    lane, patches = "third_party/lanes/%s.json" % name, "patches/" + name
    release_repository(name = name + "_release", lane = lane)
    series_repository(name = name + "_series", patches = patches)
    companions_repository(name = name + "_companions", lane = lane, patches = patches)
