"""Finds the buildbox programs that run actions, or unpacks them from Debian sid into the cache.

Sid drops each version when it gets the next, so no hash can be pinned. Instead, apt checks each
package against the archive's signed index. It works in folders of our own, and needs no root.
"""

import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.base.locking import exclusive
from enginekiln.base.reporting import say
from enginekiln.executor import software
from enginekiln.fetch import offline, store

PLAIN_RUNNER, SANDBOX_RUNNER = "buildbox-run-hosttools", "buildbox-run-bubblewrap"
PROGRAMS = ("buildbox-worker", "buildbox-casd", PLAIN_RUNNER)
MIRROR_VARIABLE = "ENGINEKILN_DEBIAN_MIRROR"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# In an offline folder, this file holds the hash of the archive that `pack_into` has stored there.
_OFFLINE_HASH = "buildbox.sha256"
_ALTERNATIVE = f"Or put {', '.join(PROGRAMS)} on PATH."
# Sid's programs need sid's C library, so they start through its loader.
_LAUNCHER = """#!/bin/sh
root=${0%/*}/../usr
libraries=$root/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/bin/${0##*/}" "$@"
"""


def find_buildbox() -> dict[str, str]:
    """Return each program's path by its name. A buildbox on PATH may lack the sandbox's runner."""
    names = (*PROGRAMS, SANDBOX_RUNNER)
    installed = {name: path for name in names if (path := shutil.which(name))}
    if installed.keys() >= set(PROGRAMS):
        return {name: os.path.abspath(path) for name, path in installed.items()}
    folder = (cache_folder() / "tools/buildbox").absolute()
    with exclusive(folder):
        if not folder.is_dir():
            _unpack(folder)
        launchers = {name: folder / "launchers" / name for name in names}
        for launcher in launchers.values():
            if not launcher.exists():
                with atomic.replacing(launcher) as scratch:
                    scratch.write_text(_LAUNCHER)
                    scratch.chmod(0o755)
    return {name: str(path) for name, path in launchers.items()}


def pack_into(offline_folder: Path) -> None:
    """Store buildbox as one archive, so that the offline machine needs neither apt nor dpkg."""
    if _intact_archive(offline_folder):
        return
    with atomic.scratch_beside(cache_folder() / "buildbox") as files:
        _unpack(files)
        sha256 = store.add(partial(_pack, files))
    atomic.write_bytes(offline_folder / _OFFLINE_HASH, sha256.encode())


def _pack(files: Path, archive: Path) -> None:
    software.run("pack buildbox", "tar", "-czf", archive, "-C", files, ".")


def _intact_archive(offline_folder: Path) -> Path | None:
    if not (record := offline_folder / _OFFLINE_HASH).is_file():
        return None
    archive = offline.path_in(offline_folder, sha256 := record.read_text().strip())
    return archive if archive.is_file() and sha256_of(archive) == sha256 else None


def _unpack(folder: Path) -> None:
    if (offline_folder := offline.folder()) and (archive := _intact_archive(offline_folder)):
        with atomic.replacing(folder) as scratch:
            scratch.mkdir()
            software.run(
                "unpack buildbox", "tar", "-xzf", archive, "-C", scratch, "--no-same-owner"
            )
        return
    offline.refuse_download("buildbox", "--executor")
    if not (shutil.which("apt-get") and _KEYRING.exists()):
        raise InputError(
            "buildbox comes from Debian, which needs apt-get and the package "
            f"debian-archive-keyring. Install them. {_ALTERNATIVE}"
        )
    mirror = os.environ.get(MIRROR_VARIABLE) or _configured_mirror()
    say("Downloading buildbox from Debian")
    with atomic.scratch_beside(folder) as apt, atomic.replacing(folder) as scratch:
        for package in _download(mirror, apt):
            _run("dpkg-deb", "-x", package, scratch)


def _configured_mirror() -> str:
    """Return the Debian mirror that the system's apt uses."""
    columns = "$(LABEL)|$(REPO_URI)"
    for line in _run("apt-get", "indextargets", "--format", columns).splitlines():
        label, _, address = line.partition("|")
        if label == "Debian":
            return address
    raise InputError(
        "buildbox comes from Debian, and apt knows no Debian mirror. Run `apt-get update`, or "
        f"set {MIRROR_VARIABLE} to a mirror's address. {_ALTERNATIVE}"
    )


def _download(mirror: str, apt: Path) -> list[Path]:
    """Download buildbox and all that it depends on, with the folder `apt` as apt's state."""
    for name in ("lists/partial", "archives/partial", "nothing"):
        (apt / name).mkdir(parents=True)
    (apt / "status").touch()
    (apt / "sources.list").write_text(f"deb [arch=amd64 signed-by={_KEYRING}] {mirror} sid main\n")
    # Keep the system's proxy settings, but not its hooks and pins, which are for its own packages.
    (apt / "apt.conf").write_text(
        "#clear APT::Update;\n#clear APT::Default-Release;\n"
        'APT::Sandbox::User "";\nDebug::NoLocking "1";\nAcquire::Languages "none";\n'
        'APT::Get::AllowUnauthenticated "0";\nAcquire::AllowInsecureRepositories "0";\n'
    )
    places = {
        "Etc::SourceList": "sources.list",
        "Etc::SourceParts": "nothing",
        "Etc::Preferences": "status",
        "Etc::PreferencesParts": "nothing",
        "State::Lists": "lists",
        "State::status": "status",
        "Cache": ".",
    }
    folders = (f"-oDir::{key}={apt}/{name}" for key, name in places.items())
    command = ["apt-get", f"-c={apt}/apt.conf", *folders]
    _run(*command, "update", "--error-on=any")
    _run(*command, "install", "--yes", "--download-only", "--no-install-recommends", "buildbox")
    return sorted(apt.glob("archives/*.deb"))


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise InputError(
            f"cannot get buildbox from Debian:\n{result.stderr.strip()}\n"
            f"Check the network, {MIRROR_VARIABLE} and the keyring's age. {_ALTERNATIVE}"
        )
    return result.stdout
