"""Pins a set of requirements and all that they need, with uv."""

import os
import re
import subprocess
import sys
import urllib.parse
from typing import NamedTuple

import tomllib

from enginekiln.document import Fields
from enginekiln.errors import InputError
from enginekiln.fetch.pip_client import pip_client
from enginekiln.pin import Pin
from enginekiln.releases import best_wheel

# The oldest glibc for which every lane's runtime has wheels.
_PLATFORM = "x86_64-manylinux_2_34"


class Resolution(NamedTuple):
    pins: list[Pin]
    extras: dict[str, list[str]]


def resolve_requirements(
    requirements: list[str], python: str, *, alone: bool = False
) -> Resolution:
    """One file a package, for CPython on Linux x86_64. With `alone`, without what they need."""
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
    command = [
        *(sys.executable, "-m", "uv", "pip", "compile", "-", "--no-config", "--no-header"),
        *(f"--python={sys.executable}", f"--python-version={python}"),
        *(f"--python-platform={_PLATFORM}", "--index-strategy=unsafe-best-match", *places),
        *(["--no-deps"] if alone else []),
    ]

    def compile_as(option: str) -> str:
        result = subprocess.run(
            [*command, option],
            input="\n".join(requirements),
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            raise InputError(f"cannot resolve {requirements[0]}:\n{result.stderr.strip()}")
        return result.stdout

    packages = tomllib.loads(compile_as("--format=pylock.toml"))["packages"]
    # That format has the files, and only the other one has the extras.
    extras = re.findall(r"^([\w.-]+)\[(.*)\]==", compile_as("--no-strip-extras"), re.M)
    return Resolution(
        [_pin(package, python) for package in packages],
        {name: listed.replace(" ", "").split(",") for name, listed in extras},
    )


def _pin(package: Fields, python: str) -> Pin:
    def file_name(file: Fields) -> str:
        return urllib.parse.unquote((file.get("url") or file["path"]).rpartition("/")[2])

    wheels = {file_name(wheel): wheel for wheel in package.get("wheels", [])}
    best = best_wheel(wheels, python)
    chosen = wheels[best] if best else package.get("sdist")
    if not chosen or "sha256" not in chosen.get("hashes", {}):
        raise InputError(f"the index gives no hashed file of {package['name']}. Use one that does.")
    return Pin(package["name"], package["version"], file_name(chosen), chosen["hashes"]["sha256"])
