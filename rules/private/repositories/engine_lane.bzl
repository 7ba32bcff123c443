"""Declares the repositories of a lane or a recipe: its build graph, and the files that it downloads."""

load("//rules/private:cpus.bzl", "CPUS")
load("//rules/private:variants.bzl", "is_part_of", "variants")
load(":graph.bzl", "graph_repository")
load(":pinned_files.bzl", "pinned_files")

def lane_repositories(name, base = "", lane = "", patches = "", peers = {}, **kwargs):
    """Declares the repositories whose names start with `name`.

    Args:
      name: The name that `engine_wheels` is given.
      base: As for `engine_lane`.
      lane: The lane or the recipe, if it has another name.
      patches: The folder of the series, if that is not the lane's own.
      peers: The lanes and recipes that are declared before it, each with its base. It shares the
        steps of those that have its lane.
      **kwargs: The `workspace` of `graph_repository`.
    """
    subjects = [{"base": peers[peer], "name": peer, "prefix": peer} for peer in peers]
    subjects.append({"base": base, "name": lane or name, "patches": patches, "prefix": name})
    for cpu in CPUS:
        for variant in variants(cpu):
            repository = name + variant.suffix
            graph_repository(
                name = repository,
                cpu = cpu,
                subjects = [json.encode(each if variant.product == "image" else each | {"base": ""}) for each in subjects],
                variants = [json.encode(each) for each in variants(cpu) if is_part_of(each, variant)],
                **kwargs
            )

            # The downloads are apart from the graph, so that a patch edit does not verify them again.
            pinned_files(name = repository + ".files", lock = "@%s//:downloads.json" % repository)

def declare_all(bases, recipes, declared = []):
    """Declares lanes, and then recipes, each of which can share the steps of those before it.

    Args:
      bases: The base image of each lane and recipe, by name.
      recipes: The names of the recipes.
      declared: The names whose repositories exist already.
    """
    peers = {}
    for name in sorted(bases, key = lambda name: (name in recipes, name)):
        if name not in declared:
            lane_repositories(name, bases[name], peers = dict(peers) if name in recipes else {})
        peers[name] = bases[name]

def declared_bases():
    """Returns the base image of each lane and recipe that a WORKSPACE file has declared so far."""
    rules = [rule for name, rule in native.existing_rules().items() if name.endswith(".x86_64.image")]
    subjects = [json.decode(rule["subjects"][-1]) for rule in rules]
    return {each["name"]: each["base"] for each in subjects if each["name"] == each["prefix"]}

def engine_lane(name, base = ""):
    """Declares the lane in `third_party/lanes/<name>.json`, or the recipe in `recipes/<name>.yaml`.

    Args:
      name: The lane's or the recipe's name. Give the same one to `engine_wheels` in a BUILD file.
      base: The image that its images are built on, like the command line's `--base`. It is a
        registry's image with its digest, or the path of a layout or an archive in the workspace.
        By default, a recipe has its lane's.
    """
    lane_repositories(name, base, peers = declared_bases())
