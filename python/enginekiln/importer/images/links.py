"""Keeps scripts working that name the image's Python, its programs or its site folder by path."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping

from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.report import Difference
from enginekiln.lanes.image_settings import ImageFile
from enginekiln.oci.filesystem import folders_above
from enginekiln.steps.image.installing import Scheme

# Files that every image has, or that the container runtime provides.
_ALWAYS_THERE = re.compile(
    r"/(usr/)?bin/(env|sh|bash|curl|cat|sleep|true|false)|/(etc|dev|proc)/.*"
)
_STANDARD_LIBRARY = re.compile(r"/(etc|usr(/local)?/lib)/python3\.\d+/(?!\w+-packages/).")
_HOME_SETTING = re.compile(r"/(root|home/[^/]+)/\.(?!cache/huggingface)[^/]+/")


def links_for(image: BuiltImage, named: Collection[str], ours: Scheme) -> dict[str, ImageFile]:
    """Return a link to our own copy for each named path that belongs to the image's Python."""
    environment, links = image.environment, {}
    targets = dict.fromkeys(environment.sites, ours.site)
    targets |= {path: f"{ours.site}/{posixpath.basename(path)}" for path in environment.checkouts}
    programs = _programs(image)
    for path in sorted(named):
        name, real = posixpath.basename(path), image.files.real(path)
        if re.fullmatch(r"python(3(\.\d+)?)?", name) and image.files.is_file(path):
            links[path] = ours.python
        elif real in programs:
            links[path] = f"{ours.prefix}/bin/{name}"
        for folder in (path, *folders_above(path)):
            if target := targets.get(image.files.real(folder)):
                links[folder] = target
    return {path: ImageFile(link=f"/{target}") for path, target in links.items()}


def hidden(image: BuiltImage, taken: Collection[str]) -> Iterator[Difference]:
    """List the taken files that programs will not find in our image, as they did in this one."""
    programs, has_home = _programs(image), image.history.assigns("ENV", "HOME")
    for path in sorted(taken):
        if path.lstrip("/") in programs:
            yield Difference("file", path, "the package's own program comes first on our PATH")
        elif _STANDARD_LIBRARY.match(path):
            yield Difference("python", path, "our Python has a standard library of its own")
        elif _HOME_SETTING.match(path) and not has_home:
            yield Difference("file", path, "our HOME is elsewhere. Move the file, or set HOME")


def _programs(image: BuiltImage) -> set[str]:
    """Return the paths of the programs that Python packages install."""
    return {
        image.files.real(f"{package.installed.site}/{path}")
        for package in image.environment.packages.values()
        for path in package.recorded
        if re.fullmatch(r"(\.\./)+bin/[^/]+", path)
    }


def unmet(
    image: BuiltImage, named: Collection[str], taken: Mapping[str, ImageFile]
) -> Iterator[Difference]:
    """List the files that the settings or the taken files name, and that our image may lack."""
    real = set(map(image.files.real, taken))
    links = {path for path, file in taken.items() if file.link}
    for path in sorted(named):
        is_linked = not links.isdisjoint(folders_above(path))
        is_ours = _ALWAYS_THERE.fullmatch(path) or is_linked or image.files.real(path) in real
        if image.files.is_file(path) and not is_ours:
            how = "the image's settings or files name it, and the lane does not take it"
            yield Difference("file", path, how)
