"""Makes sure that an image built on a base imports our files, and not other copies of them."""

import posixpath
from collections.abc import Iterable
from itertools import product

from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.image import Blob, Image
from enginekiln.oci.launch import launch_of
from enginekiln.oci.python_path import provider, search_paths
from enginekiln.steps.image.layer import Layer, Sources
from enginekiln.wheels.shared_files import is_stray


def finished_image(base: Image, layers: Iterable[Layer], settings: Fields) -> Filesystem:
    """Read our layers back on top of the base's, as a container runtime would."""
    blobs = (*base.layers, *(Blob(layer.path, layer.diff_id) for layer in layers))
    return Filesystem(base._replace(layers=blobs, config={**base.config, "config": settings}))


def sources_among(paths: Iterable[str]) -> list[str]:
    """Pick the Python files that can be imported, from paths relative to a site folder."""
    sources = (path for path in paths if path.endswith(".py") and not is_stray(path))
    return [path for path in sources if all(map(str.isidentifier, path[:-3].split("/")))]


def runtime_sources(files: Filesystem, site: str) -> Sources:
    """List the top-level modules and packages of the runtime that we installed."""
    paths = (path for name in files.names_in(site) for path in (name, f"{name}/__init__.py"))
    return {path: site for path in sources_among(paths) if files.is_file(f"{site}/{path}")}


def with_runtime_first(files: Filesystem, site: str) -> Filesystem:
    """Put our packages first on PYTHONPATH, if the base's would hide one of them."""
    variables = files.image.variables
    if not (given := variables.get("PYTHONPATH")):
        return files
    folders = [launch_of(files).path_of(entry) for entry in given.split(":")]
    if all(provider(files, folders, source) is None for source in runtime_sources(files, site)):
        return files
    variables["PYTHONPATH"] = f"/{site}:{given}"
    settings = {**files.image.config["config"], "Env": [f"{k}={v}" for k, v in variables.items()]}
    return Filesystem(files.image._replace(config={**files.image.config, "config": settings}))


def require_imported(files: Filesystem, site: str, sources: Sources) -> None:
    """Refuse a finished image whose Python may take one of the sources from the wrong folder."""
    for (source, wanted), path in product(sorted(sources.items()), search_paths(files, site)):
        # No folder has a package that an editable install's import hook finds.
        if (found := provider(files, path, source)) is None or found == wanted:
            continue
        name = source.removesuffix(".py").partition("/")[0]
        copy = posixpath.join("/", found, name)
        if wanted is not None:
            problem = f"may import {name} from {copy}, and not ours from /{wanted}"
        elif files.is_file(f"{found}/{source}"):
            problem = f"could still import {name}, which the lane removes, from {copy}"
        else:
            continue
        raise InputError(
            f"the image built on {files.image.name} {problem}. In that base, remove the copy, or "
            f"keep /{found} off Python's path. PYTHONPATH, WORKDIR, the entry point and .pth "
            "files can each put it there."
        )
