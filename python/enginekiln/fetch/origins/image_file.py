"""Takes a package from an image on this machine: an OCI layout, or a file from `docker save`.

It differs from the origin in `image` only in that a lane holds its path relative to the workspace.
"""

from enginekiln.fetch.origins import image

ORIGIN = image.ORIGIN._replace(name=image.ON_DISK, spec="", is_local=True)
