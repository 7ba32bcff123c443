"""Pins a set of requirements and all that they need, with uv."""

import os
import re
import subprocess
import sys
import tempfile
import urllib.parse
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import tomllib

from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import pip_client
from enginekiln.lanes.releases import best_wheel
from enginekiln.lanes.target import Target


class UnresolvableError(InputError):
    """The message is uv's, which names the requirements that clash."""


class Policy(NamedTuple):
    """How to choose among the versions that the requirements allow."""

    preferred: tuple[str, ...] = ()  # Exact versions, taken wherever they fit.
    constraints: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    before: datetime | None = None  # Later uploads do not count.
    wheels_only: bool = False
    alone: bool = False  # Without what the requirements need.


class Resolution(NamedTuple):
    pins: list[Pin]
    extras: dict[str, list[str]]
    uploaded: dict[str, datetime]  # For the packages whose index says so.


def resolve_requirements(requirements: list[str], target: Target, policy: Policy) -> Resolution:
    """One file a package."""
    with tempfile.TemporaryDirectory() as scratch:

        def file(name: str, lines: tuple[str, ...]) -> Path:
            Path(scratch, name).write_text("\n".join(lines))
            return Path(scratch, name)

        options = [
            f"--constraints={file('constraints.txt', policy.constraints).as_uri()}",
            f"--overrides={file('overrides.txt', policy.overrides).as_uri()}",
            # uv keeps the versions that its output file has already.
            f"--output-file={file('lock.txt', policy.preferred)}",
            *([f"--exclude-newer={policy.before.isoformat()}"] if policy.before else []),
            *(["--no-deps"] if policy.alone else []),
        ]
        both = ["--only-binary=:all:"] if policy.wheels_only else []
        # Only this format has the extras, and only the other one has the files.
        listed = _compile(requirements, target, [*options, *both, "--no-strip-extras"])
        chosen = re.findall(r"^([\w.-]+)(?:\[(.*)\])?==([^\s;]+)", listed, re.M)
        exact = [f"{name}=={version}" for name, _, version in chosen]
        lock = _compile(exact, target, [*both, "--no-deps", "--format=pylock.toml"])
    files = [(package, _file_of(package, target)) for package in tomllib.loads(lock)["packages"]]
    return Resolution(
        [Pin(p["name"], p["version"], _file_name(f), f["hashes"]["sha256"]) for p, f in files],
        {name: extras.replace(" ", "").split(",") for name, extras, _ in chosen if extras},
        {p["name"]: file["upload-time"] for p, file in files if "upload-time" in file},
    )


def _compile(requirements: list[str], target: Target, options: list[str]) -> str:
    pip = pip_client()
    # A lock is for other machines too, so this one's local folders stay out if there is a choice.
    remote = [index for index in pip.indexes if not index.startswith("file:")]
    indexes = remote or pip.indexes
    places = [f"--index-url={indexes[0]}"] if indexes else ["--no-index"]
    places += [f"--extra-index-url={index}" for index in indexes[1:]]
    places += [f"--find-links={place}" for place in pip.find_links if not remote]
    places += [f"--allow-insecure-host={host}" for host in pip.transport.unverified_hosts]
    environment = os.environ | {f"{k}_proxy": v for k, v in pip.transport.proxies.items()}
    if pip.transport.ca_bundle:
        environment["SSL_CERT_FILE"] = pip.transport.ca_bundle
    platform = f"{target.cpu}-manylinux_{target.glibc.replace('.', '_')}"
    command = [
        *(sys.executable, "-m", "uv", "pip", "compile", "-", "--no-config", "--no-header"),
        *(f"--python={sys.executable}", f"--python-version={target.python}"),
        *(f"--python-platform={platform}", "--index-strategy=unsafe-best-match", *places),
    ]
    result = subprocess.run(
        [*command, *options],
        input="\n".join(requirements),
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        said = re.sub(r"(?m)^warning: .*\n", "", result.stderr).strip()
        raise UnresolvableError(f"cannot resolve {requirements[0]}:\n{said}")
    return result.stdout


def _file_name(file: Fields) -> str:
    return urllib.parse.unquote((file.get("url") or file["path"]).rpartition("/")[2])


def _file_of(package: Fields, target: Target) -> Fields:
    wheels = {_file_name(wheel): wheel for wheel in package.get("wheels", [])}
    best = best_wheel(wheels, target)
    chosen: Fields | None = wheels[best] if best else package.get("sdist")
    if not chosen or "sha256" not in chosen.get("hashes", {}):
        raise InputError(f"the index gives no hashed file of {package['name']}. Use one that does.")
    return chosen
