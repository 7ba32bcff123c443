"""A package as it is installed in an environment, with whatever was edited there."""

import base64
import csv
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from enginekiln.base import document
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.fetch import snapshot, store
from enginekiln.fetch.origins.origin import Origin, Source, Wanted
from enginekiln.fetch.pin import ANCESTRY, Pin, canonical_name

INSTALLERS_OWN = re.compile(
    r"\.\./|__editable__|.*__pycache__/"
    r"|[^/]*\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)$"
)


def installed_in(environment: str) -> dict[str, metadata.Distribution]:
    """Given its folder, its Python or its site-packages. Nothing is run, so any CPU's will do."""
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
    """`place` is an environment, which `#NAME` may follow. Gives that place with the name."""
    environment, mark, name = place.rpartition("#")
    if not mark or os.path.exists(place):
        environment, name = place, ""
    packages, names = installed_in(environment), [canonical_name(name)] if name else wanted
    if not (name := next(filter(packages.__contains__, names), "")):
        raise InputError(
            f"{environment} has no {' or '.join(names)} installed. Name another environment, or "
            "a package in it as env:PATH#NAME."
        )
    return f"{os.path.abspath(environment)}#{name}", packages[name]


def editable_folders(name: str, direct_url: str | None) -> list[Path]:
    """Where a package may be, if its `direct_url.json` says that it runs from a checkout."""
    source = json.loads(direct_url or "{}")
    if not source.get("dir_info", {}).get("editable"):
        return []
    checkout = Path("/", url2pathname(urlsplit(source["url"]).path))
    own = canonical_name(name).removesuffix("-python").replace("-", "_")
    return [Path(os.path.normpath(checkout / holder / own)) for holder in ("", "python", "src")]


def files_of(package: metadata.Distribution, root: Path = Path("/")) -> dict[str, Path]:
    """Those that its RECORD lists, and any that were added to its folders."""
    site = Path(str(package.locate_file("")))
    rows = csv.reader((package.read_text("RECORD") or "").splitlines())
    listed = [row[0] for row in rows if row and not INSTALLERS_OWN.match(row[0])]
    files = {name: site / name for name in listed if (site / name).is_file()}
    tops = {site / name.partition("/")[0] for name in listed}
    checkouts = editable_folders(package.name, package.read_text("direct_url.json"))
    tops.update(root.joinpath(*folder.parts[1:]) for folder in checkouts)
    for top in sorted(top for top in tops if (top / "__init__.py").is_file()):
        files |= {f"{top.name}/{n}": f for n, f in snapshot.files_in(top, top.iterdir()).items()}
    if all(".dist-info/" in name or name.endswith(".pth") for name in files):
        raise InputError(f"the files of {package.name} are not in {site}. Install it from a wheel.")
    return files


def wheel_name(package: metadata.Distribution) -> str:
    tags = re.findall(r"(?m)^Tag: *(\w+)-(\w+)-(\w+)", package.read_text("WHEEL") or "")
    if not tags:
        raise InputError(f"{package.name} was not installed from a wheel. Install it with pip.")
    parts = (".".join(sorted(set(part))) for part in zip(*tags, strict=True))
    name = canonical_name(package.name).replace("-", "_")
    return "-".join([name, package.version, *parts]) + ".whl"


def repack(files: Mapping[str, Path], path: Path) -> None:
    info = next(n for n in files if n.endswith(".dist-info/WHEEL")).removesuffix("/WHEEL")
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    for member, file in sorted(files.items()):
        digest = base64.urlsafe_b64encode(bytes.fromhex(sha256_of(file))).rstrip(b"=")
        rows.writerow((member, f"sha256={digest.decode()}", file.stat().st_size))
    own = {"RECORD": record.getvalue().encode(), ANCESTRY: document.render({"upstream": []})}
    snapshot.write(path, {**files, **{f"{info}/{n}": data for n, data in own.items()}})


class _Repacker:
    def download(self, url: str, path: Path, name: str) -> None:
        repack(files_of(chosen_package(url, ())[1]), path)


def _identify(place: str, wanted: Wanted) -> Pin:
    location, package = chosen_package(place, [*wanted.engines, *wanted.companions])
    pin = Pin.of_wheel(wheel_name(package))
    return store.hashed(pin._replace(origin=ORIGIN.name, location=location))


def _neighbours(pin: Pin) -> dict[str, str]:
    packages = installed_in(str(pin.location).rpartition("#")[0])
    return {name: package.version for name, package in packages.items()}


ORIGIN = Origin(
    "env",
    "whether that environment has changed since; if so, pin it again",
    lambda pin, _: [Source(_Repacker(), str(pin.location))],
    spec=r"env:(.+)",
    identify=_identify,
    is_local=True,
    neighbours=_neighbours,
)
