"""Repacks a package that is installed in a Python environment as a wheel, with any edits to it."""

import base64
import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

from enginekiln.base import document
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.text import encode
from enginekiln.fetch import snapshot, source_tree, store
from enginekiln.fetch.origins.origin import Download, Origin, PackageQuery
from enginekiln.fetch.pin import ANCESTRY, Pin, canonical_name
from enginekiln.fetch.transport import local_path

# Matches the paths in a RECORD that the installer wrote, and that were not in the wheel.
INSTALLERS_OWN = re.compile(
    r"\.\./|__editable__|.*__pycache__/"
    r"|[^/]*\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)$"
)


def installed_in(environment: str) -> dict[str, metadata.Distribution]:
    """List an environment's packages, given its folder, its Python or its site-packages.

    Nothing is run, so the environment may be for any CPU.
    """
    root = Path(environment)
    if not root.exists():
        raise InputError(f"there is no environment {root}. Check the path.")
    root = root if root.is_dir() else root.parent.parent
    sites = [root, *sorted(root.glob("local/lib/python3*/*-packages"))]
    sites += sorted(root.glob("lib*/python3*/*-packages"))
    found: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions(path=list(map(str, sites))):
        if "Name" in package.metadata and "Version" in package.metadata:
            found.setdefault(canonical_name(package.name), package)
    return found


def chosen_package(place: str, wanted: Sequence[str]) -> tuple[str, metadata.Distribution]:
    """Find the package that `PATH#NAME` names or, for a bare `PATH`, the first wanted one.

    Return its location in the form `PATH#NAME`, and the package.
    """
    environment, separator, name = place.rpartition("#")
    if not separator or os.path.exists(place):
        environment, name = place, ""
    packages, names = installed_in(environment), [canonical_name(name)] if name else wanted
    if not (name := next(filter(packages.__contains__, names), "")):
        raise InputError(
            f"{environment} has no {' or '.join(names)} installed. Name another environment, or "
            "a package in it as env:PATH#NAME."
        )
    return f"{os.path.abspath(environment)}#{name}", packages[name]


def editable_folders(name: str, direct_url: str | None) -> list[Path]:
    """Return the folders where an editable install's package may be, or none for others."""
    source = json.loads(direct_url or "{}")
    if not source.get("dir_info", {}).get("editable"):
        return []
    checkout = "/" / local_path(source["url"])
    own = canonical_name(name).removesuffix("-python").replace("-", "_")
    return [Path(os.path.normpath(checkout / parent / own)) for parent in ("", "python", "src")]


def record_rows(package: metadata.Distribution) -> list[list[str]]:
    """Return the path, hash and size of each file in RECORD, even of one that is gone."""
    return list(filter(None, csv.reader((package.read_text("RECORD") or "").splitlines())))


def files_of(
    package: metadata.Distribution,
    checkouts: list[Path] | None = None,
    broken: list[Path] | None = None,
) -> dict[str, Path]:
    """Return the files that a package's RECORD lists, and any that were added to its folders.

    A package among the `checkouts` takes the place of the installed folder of its name. By default
    they are the folders of an editable install. Links that lead outside are added to `broken`.
    """
    site = Path(str(package.locate_file("")))
    if checkouts is None:
        checkouts = editable_folders(package.name, package.read_text("direct_url.json"))
    checkouts = [folder for folder in checkouts if (folder / "__init__.py").is_file()]
    replaced = tuple(f"{folder.name}/" for folder in checkouts)
    listed = [name for name, *_ in record_rows(package) if not INSTALLERS_OWN.match(name)]
    listed = [name for name in listed if not name.startswith(replaced)]
    files = {name: site / name for name in listed if (site / name).is_file()}
    top_folders = {*(site / name.partition("/")[0] for name in listed), *checkouts}
    for top in sorted(top for top in top_folders if (top / "__init__.py").is_file()):
        found = snapshot.files_in(top, top.iterdir(), broken)
        files |= {f"{top.name}/{name}": file for name, file in found.items()}
    if all(".dist-info/" in name or name.endswith(".pth") for name in files):
        raise InputError(f"the files of {package.name} are not in {site}. Install it from a wheel.")
    return files


def wheel_name(package: metadata.Distribution) -> str:
    """Return the file name of the wheel that the package was installed from."""
    tags = re.findall(r"(?m)^Tag: *(\w+)-(\w+)-(\w+)", package.read_text("WHEEL") or "")
    if not tags:
        raise InputError(f"{package.name} was not installed from a wheel. Install it with pip.")
    parts = (".".join(sorted(set(part))) for part in zip(*tags, strict=True))
    name = canonical_name(package.name).replace("-", "_")
    return "-".join([name, package.version, *parts]) + ".whl"


def repack(files: Mapping[str, Path], path: Path) -> None:
    """Write the files as a wheel. Lanes pin its hash, so its bytes must never change."""
    info = next(n for n in files if n.endswith(".dist-info/WHEEL")).removesuffix("/WHEEL")
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    for member, file in sorted(files.items()):
        digest = base64.urlsafe_b64encode(bytes.fromhex(sha256_of(file))).rstrip(b"=")
        rows.writerow((member, f"sha256={digest.decode()}", file.stat().st_size))
    own = {"RECORD": encode(record.getvalue()), ANCESTRY: document.render({"upstream": []})}
    snapshot.write(path, {**files, **{f"{info}/{n}": data for n, data in own.items()}})


def _shippable_files(package: metadata.Distribution) -> dict[str, Path]:
    """Return a package's files without added hidden ones. Refuse an added secret or a lost link."""
    broken: list[Path] = []
    files = files_of(package, broken=broken)
    if lost := set(broken) - set(files.values()):
        raise InputError(
            f"{min(lost)} is a link that leads outside the package. Put a copy in its place."
        )
    added = files.keys() - {name for name, *_ in record_rows(package)}
    private = {name: why for name in sorted(added) if (why := source_tree.private_reason(name))}
    tracked = source_tree.tracked_files(files[min(private)]) if private else set()
    for name in (name for name in private if files[name].resolve() not in tracked):
        if private[name] is source_tree.Reason.SECRET:
            raise InputError(
                f"{files[name]} was added to the package, and is named like a secret. Move it "
                "away. If it belongs to an editable install, `git add` it."
            )
        del files[name]
    return files


def _downloads(pin: Pin, _: list[str]) -> Iterator[Download]:
    _location, package = chosen_package(str(pin.location), ())
    # The pin's hash tells whether its lane has all files, as those of 0.2.0 do.
    for select in (files_of, _shippable_files):
        yield Download(str(pin.location), partial(repack, select(package)))


def _identify(place: str, wanted: PackageQuery) -> Pin:
    location, package = chosen_package(place, [*wanted.engines, *wanted.companions])
    pin = Pin.of_wheel(wheel_name(package))
    digest = store.add(partial(repack, _shippable_files(package)))
    return pin._replace(sha256=digest, origin=ORIGIN.name, location=location)


def _neighbours(pin: Pin) -> dict[str, str]:
    packages = installed_in(str(pin.location).rpartition("#")[0])
    return {name: package.version for name, package in packages.items()}


ORIGIN = Origin(
    "env",
    "whether that environment has changed since; if so, pin it again",
    _downloads,
    spec=r"env:(.+)",
    identify=_identify,
    is_local=True,
    neighbours=_neighbours,
)
