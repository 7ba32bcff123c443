"""Resolves requirements and their dependencies to pinned files, by running `uv pip compile`."""

import os
import re
import sys
import tempfile
import urllib.parse
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import tomllib

from enginekiln.base import processes
from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.fetch import store, urls
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import PipClient, pip_client
from enginekiln.fetch.urls import is_remote, redact
from enginekiln.lanes.platforms import find_platform
from enginekiln.lanes.releases import best_wheel
from enginekiln.lanes.target import Target

# Only these UV_* variables are passed on. The others choose indexes and versions, which pip's
# settings and the policy must decide.
_UV_SETTINGS = ("UV_CACHE_DIR", "UV_NO_CACHE", "UV_CONCURRENT_", "UV_HTTP_", "UV_KEYRING_")

# One package in uv's requirements.txt output. A package that is named as a file has no version.
_ENTRY = (
    r"^(?P<name>[\w.-]+)(\[(?P<extras>.*)\])?(==(?P<version>[^\s;]+)| @ ).*\n"
    r"(?P<comments>( +#.*\n)*)"
)
# uv's ways of saying that it found no such package or version.
_ABSENT = (
    r"was not found in the|there (is no version|are no versions) of|only .* (is|are) available"
)
_YANKED = r'`([\w.-]+)==\S+` is yanked(?: \(reason: "(.*)"\))?'


class UnresolvableError(InputError):
    """No set of versions meets the requirements. uv's message names those that clash."""

    @property
    def lacks_a_wheel(self) -> bool:
        """Whether some package has files, but no wheel for the target."""
        return bool(re.search(r"matching\s+platform\s+tag|no\s+usable\s+wheels", str(self)))


class Policy(NamedTuple):
    """How to choose among the versions that the requirements allow."""

    preferred: tuple[str, ...] = ()  # Exact versions, taken wherever they fit.
    constraints: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    before: datetime | None = None  # Later uploads do not count.
    undated: tuple[str, ...] = ()  # The packages to which `before` does not apply.
    wheels_only: bool = False
    alone: bool = False  # Resolve only the requirements themselves, without their dependencies.
    constraint_files: tuple[str, ...] = ()  # URLs.
    indexes: tuple[str, ...] = ()  # Searched before the user's own.
    given: tuple[Pin, ...] = ()  # Wheels on no index, which the requirements name as files.


class Resolution(NamedTuple):
    pins: list[Pin]
    extras: dict[str, list[str]]
    uploaded: dict[str, datetime]  # For the packages whose index says so.
    required_by: dict[str, list[str]]  # The packages that require each one.
    withdrawn: dict[str, str]  # The packages whose version is yanked, each with the reason.


def resolve_requirements(requirements: list[str], target: Target, policy: Policy) -> Resolution:
    """Return one pinned file for each package that the requirements need."""
    with tempfile.TemporaryDirectory() as scratch:

        def file(name: str, lines: tuple[str, ...]) -> Path:
            Path(scratch, name).write_text("\n".join(lines))
            return Path(scratch, name)

        options = [
            f"--constraints={file('constraints.txt', policy.constraints).as_uri()}",
            *(f"--constraints={address}" for address in policy.constraint_files),
            f"--overrides={file('overrides.txt', policy.overrides).as_uri()}",
            # uv keeps the versions that its output file has already.
            f"--output-file={file('lock.txt', policy.preferred)}",
            *([f"--exclude-newer={policy.before.isoformat()}"] if policy.before else []),
            *(f"--exclude-newer-package={name}=false" for name in policy.undated if policy.before),
            *(["--no-deps"] if policy.alone else []),
        ]
        binary_only = ["--only-binary=:all:"] if policy.wheels_only else []
        # uv runs twice: only requirements.txt has the extras, and only pylock.toml has the files.
        options += [*binary_only, "--no-strip-extras", "--refresh", "--emit-index-annotation"]
        listed, warnings = _compile(requirements, target, policy, options)
        entries = {entry["name"]: entry for entry in re.finditer(_ENTRY, listed, re.M)}
        given = {pin.name: pin for pin in policy.given}
        for name, entry in entries.items():
            if not entry["version"] and name not in given:
                raise InputError(
                    f"a requirement or a constraint names {name} by its address. Name its version, "
                    "or give `enginekiln pin` its wheel with --with."
                )
        exact = [f"{name}=={e['version']}" for name, e in entries.items() if e["version"]]
        options = [*binary_only, "--no-deps", "--format=pylock.toml"]
        lock, _ = _compile(exact, target, policy, options)
    packages = tomllib.loads(lock).get("packages", [])
    files = [(package, _file_of(package, target, policy)) for package in packages]
    extras, annotations, required_by = {}, {}, {}
    for name, entry in entries.items():
        annotations[name] = re.findall(r"# +(?:via |from )?(\S+)$", entry["comments"], re.M)
        required_by[name] = [word for word in annotations[name] if word in entries]
        if entry["extras"]:
            extras[name] = entry["extras"].replace(" ", "").split(",")
    pins = [_pin_of(p, file, _index_of(annotations[p["name"]], policy)) for p, file in files]
    pins += [pin for name, pin in given.items() if name in entries]
    uploaded = {p["name"]: file["upload-time"] for p, file in files if "upload-time" in file}
    pins.sort(key=lambda pin: pin.name)
    return Resolution(pins, extras, uploaded, required_by, dict(re.findall(_YANKED, warnings)))


def _index_of(annotations: list[str], policy: Policy) -> str | None:
    """Return the index that a package came from, if it is one of the lane's own.

    An index from the user's settings is never recorded in a lock.
    """
    named = {redact(word).rstrip("/") for word in annotations}
    return next((index for index in policy.indexes if index.rstrip("/") in named), None)


def _unsearched(pip: PipClient) -> list[str]:
    """List the local indexes and find-links of pip's that locking ignores.

    A lock must work on other machines, so local ones count only if no index is remote.
    """
    local = [place for place in (*pip.indexes, *pip.find_links) if not is_remote(place)]
    return local if any(map(is_remote, pip.indexes)) else []


def _environment(pip: PipClient, lane_indexes: tuple[str, ...]) -> dict[str, str]:
    """Translate pip's settings to uv's variables, which unlike flags keep logins private."""
    transport, unsearched = pip.transport, _unsearched(pip)
    usual = [index for index in pip.indexes if index not in unsearched]
    # uv asks its main index last.
    ordered = [*usual[:1], *map(urls.with_login, lane_indexes), *usual[1:]]
    indexes = [index.replace(" ", "%20") for index in ordered]
    places = [place for place in pip.find_links if place not in unsearched]
    bundle = "SSL_CERT_DIR" if os.path.isdir(transport.ca_bundle or "") else "SSL_CERT_FILE"
    settings = {
        "UV_INDEX_URL": "".join(indexes[:1]),
        "UV_EXTRA_INDEX_URL": " ".join(indexes[1:]),
        "UV_FIND_LINKS": ",".join(place.replace(",", "%2C") for place in places),
        "UV_NATIVE_TLS": "1",  # The system's certificates, as for downloads.
        bundle: transport.ca_bundle,
        "SSL_CLIENT_CERT": transport.client_certificate,
        **{f"{scheme}_proxy": proxy for scheme, proxy in transport.proxies.items()},
    }
    inherited = {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_UV_SETTINGS) or not name.startswith("UV_"))
        and not (transport.proxies and name.lower().endswith("_proxy"))
    }
    defaults = {
        "UV_HTTP_TIMEOUT": str(max(int(transport.timeout), 30)),  # Never below uv's own.
        "UV_HTTP_RETRIES": str(transport.retries),
    }
    return defaults | inherited | {name: value for name, value in settings.items() if value}


def _compile(
    requirements: list[str], target: Target, policy: Policy, options: list[str]
) -> tuple[str, str]:
    """Run uv, and return its output and its warnings."""
    pip = pip_client()
    manylinux = f"{target.cpu}-manylinux_{target.glibc.replace('.', '_')}"
    platform = find_platform(target.cpu).uv_name or manylinux
    command = [
        *(sys.executable, "-P", "-m", "uv", "pip", "compile", "-", "--no-config", "--no-header"),
        *(f"--python={sys.executable}", f"--python-version={target.python}"),
        *(f"--python-platform={platform}", "--index-strategy=unsafe-best-match"),
        *(f"--allow-insecure-host={host}" for host in pip.transport.unverified_hosts),
        *([] if pip.indexes or policy.indexes else ["--no-index"]),
    ]
    environment = _environment(pip, policy.indexes)
    listed = encode("\n".join(requirements))
    result = processes.run([*command, *options], stdin=listed, env=environment)
    if result.returncode:
        message = re.sub(r"(?m)^warning: .*\n", "", decode(result.stderr)).strip()
        if "matching platform tag" in " ".join(message.split()):
            message += (
                f"\nThat package has no wheel for {target}. Give `pin` one with --with, "
                "leave the package out with --remove, or pin another release."
            )
        elif (local := _unsearched(pip)) and re.search(_ABSENT, " ".join(message.split())):
            message += (
                f"\npip's local folder {local[0]} was not searched, because a lock must work on "
                "other machines. Give `pin` a wheel from there with --with."
            )
        raise UnresolvableError(f"cannot resolve {requirements[0].partition(' @ ')[0]}:\n{message}")
    return decode(result.stdout), decode(result.stderr)


def _file_name(file: Fields) -> str:
    return urllib.parse.unquote((file.get("url") or file["path"]).rpartition("/")[2])


def _file_of(package: Fields, target: Target, policy: Policy) -> Fields:
    """Choose a package's best wheel in pylock.toml, or else its sdist."""
    wheels = {_file_name(wheel): wheel for wheel in package.get("wheels", [])}
    best = best_wheel(wheels, target)
    # pylock.toml lists yanked files too, and does not mark them.
    if best_wheel(wheels.keys() - {best}, target):
        links = pip_client().including(policy.indexes).links(package["name"], [])
        yanked = {link.file for link in links if link.yanked is not None}
        best = best_wheel(wheels.keys() - yanked, target) or best
    chosen: Fields | None = wheels[best] if best else package.get("sdist")
    if not chosen:
        raise InputError(f"the index has no file of {package['name']} for {target}.")
    return chosen


def _pin_of(package: Fields, file: Fields, index: str | None) -> Pin:
    """Pin a file from pylock.toml. If the index gives no sha256, the file is downloaded."""
    sha256 = file.get("hashes", {}).get("sha256", "").lower()
    pin = Pin(package["name"], package["version"], _file_name(file), sha256, location=index)
    return store.hashed(pin)
