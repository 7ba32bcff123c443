"""Declares an image's other files, system packages and settings for the lane's image."""

import posixpath
from collections.abc import Collection

from enginekiln.base.transaction import Writes
from enginekiln.importer.images import links
from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.environment import Environment
from enginekiln.importer.images.files import FileImport, paths_in
from enginekiln.importer.images.report import Difference, Report
from enginekiln.importer.images.settings import SettingsImport, commands_of, read_settings
from enginekiln.importer.images.system_packages import SystemPackages
from enginekiln.importer.images.variables import are_nested
from enginekiln.lanes.image_settings import ImageFile, ImageSettings
from enginekiln.lanes.image_writer import add_to_lane
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.system_packages import lock_writes
from enginekiln.steps.image import declared
from enginekiln.steps.image.installing import Scheme
from enginekiln.steps.image.settings import settings


def declare_image(
    image: BuiltImage,
    lane: Lane,
    base: Environment | None,
    checkout: str | None,
    own_wheels: Collection[str],
    report: Report,
) -> Writes:
    """Return the writes for the lane's image, and add what it will lack to the report.

    `base` is the image that the lane is pinned to, and `checkout` is the engine's.
    """
    system, earlier = SystemPackages(image, not base), lane.image()
    theirs, files = read_settings(image.files.image.settings), FileImport(image, system, report)
    folder, words = theirs.workdir or "/", [*commands_of(theirs), *theirs.env.values()]
    relative = (posixpath.join(folder, word) for text in words for word in text.split())
    files.take([*paths_in(words), *filter(image.files.is_file, relative)], checkout, own_wheels)
    taken = files.taken
    if base:
        files.list_deletions(base.image)
    else:
        named = paths_in([folder, *words, *files.texts()])
        report.differences += links.hidden(image, taken)
        taken = links.links_for(image, named, Scheme.of(lane.python)) | taken
        report.differences += links.unmet(image, named, taken)
        if folder != "/" and not any(are_nested(folder, path) for path in taken):
            taken[folder] = ImageFile()
        if (python := image.environment.python) not in (None, lane.python):
            how = f"the image has {python}, and ours has {lane.python}"
            report.differences.append(Difference("system", "Python", how, in_base=True))

    def result_of(own: ImageSettings) -> ImageSettings:
        plain = base.image.image.settings if base else settings(lane, None)
        return read_settings(declared.applied(plain, declared.as_config(own)))

    comparison = SettingsImport(image, taken, not base)
    packages = tuple(name for name in system.requirements if name not in earlier.packages)
    added = comparison.missing_from(result_of(earlier))._replace(packages=packages)
    report.settings, final = _names(added), earlier.extended(added)
    report.differences += system.differences(final.packages)
    report.differences += comparison.differences(result_of(final))
    writes = add_to_lane(lane, added._replace(files=dict(sorted(taken.items()))))
    for lock in lane.locks() if packages else ():
        writes |= lock_writes(lane.root, lane.name, final.packages, lock.cpu)
    return writes


def _names(added: ImageSettings) -> list[str]:
    """Name the variables, and the other kinds of settings, that are added."""
    fields = added._asdict() | {"env": {}, "entrypoint": added.entrypoint is not None}
    return [*added.env, *(key for key, value in fields.items() if value)]
