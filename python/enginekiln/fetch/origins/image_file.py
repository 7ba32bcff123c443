"""A package in an image's layout or archive, whose path a lane holds relative to its workspace."""

from enginekiln.fetch.origins import image

ORIGIN = image.ORIGIN._replace(name=image.ON_DISK, spec="", is_local=True)
