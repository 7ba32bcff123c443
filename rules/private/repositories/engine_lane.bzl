"""Declares the repositories of one lane: its build graph, and the files that it downloads."""

load("//rules/private:cpus.bzl", "CPUS")
load("//rules/private:variants.bzl", "is_part_of", "variants")
load(":graph.bzl", "graph_repository")
load(":pinned_files.bzl", "pinned_files")

def lane_repositories(name, base = "", **kwargs):
    """Declares the repositories whose names start with `name`.

    Args:
      name: The name that `engine_wheels` is given.
      base: As for `engine_lane`.
      **kwargs: The `lane`, `patches` and `workspace` of `graph_repository`.
    """
    for cpu in CPUS:
        for variant in variants(name, cpu):
            shared = [json.encode(each) for each in variants(name, cpu) if is_part_of(each, variant)]
            graph_repository(name = variant.repository, base = base if variant.product == "image" else "", cpu = cpu, variants = shared, **kwargs)

            # The downloads are apart from the graph, so that a patch edit does not verify them again.
            pinned_files(name = variant.repository + ".files", lock = "@%s//:downloads.json" % variant.repository)

def engine_lane(name, base = ""):
    """Declares the lane in `third_party/lanes/<name>.json`, with the patches in `patches/<name>`.

    Args:
      name: The lane's name. Give the same one to `engine_wheels` in a BUILD file.
      base: The image that the lane's images are built on, like the command line's `--base`. It is
        a registry's image with its digest, or the path of a layout or an archive in the workspace.
    """
    lane_repositories(name, base, lane = name, patches = "patches/" + name)
