"""Images that tests write with tarfile, and read back with skopeo and crane."""

import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path
from typing import NamedTuple

from support import toy
from support.runfiles import runfile

from enginekiln.base.folders import lock_path
from enginekiln.fetch import store
from enginekiln.fetch.pin import read_lock
from enginekiln.fetch.toolchains import installed

LOCKS = ("bootstrap", "crane", "image", "image_tools", "python", "skopeo", "system", "zstd")
COMPILERS = ("bootstrap", "cmake", "cuda", "gcc", "ptx", "python")
SITE = "usr/local/lib/python3.12/dist-packages"
_TYPES = "application/vnd.oci.image."


class Link(NamedTuple):
    target: str
    kind: bytes = tarfile.SYMTYPE


def system(glibc=35, cpu="x86_64"):
    folder = f"usr/lib/{cpu}-linux-gnu"
    return {
        "lib": Link("usr/lib"),
        f"{folder}/libc.so.6": f"\0GLIBC_2.2.5\0GLIBC_2.9\0GLIBC_2.{glibc}\0GLIBC_PRIVATE\0",
        f"{folder}/libstdc++.so.6": "",
    }


def python(version="3.12"):
    return {f"usr/bin/python{version}": "", "usr/bin/python3": Link(f"python{version}")}


def as_installed(wheel, site=SITE):
    return {f"{site}/{name}": data for name, data in toy.members(wheel).items()}


def tar_of(files):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, Link):
                entry.linkname, entry.type = content
                tar.addfile(entry)
            else:
                data = content.encode() if isinstance(content, str) else content
                entry.size, entry.mode = (
                    len(data),
                    0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644,
                )
                tar.addfile(entry, io.BytesIO(data))
    return out.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def write_layout(folder, *layers, architecture="amd64", pack=gzip.compress, history=(), **settings):
    """Each layer is a dict of files, or a tar file. Another call adds an image to the index."""
    (blobs := folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def blob(kind, data):
        (blobs / digest(data)[7:]).write_bytes(data)
        return {"mediaType": _TYPES + kind, "digest": digest(data), "size": len(data)}

    tars = [tar_of(layer) if isinstance(layer, dict) else layer for layer in layers]
    platform = {"architecture": architecture, "os": "linux"}
    rootfs = {"type": "layers", "diff_ids": list(map(digest, tars))}
    config = json.dumps({**platform, "config": settings, "rootfs": rootfs, "history": history})
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPES}manifest.v1+json",
        "config": blob("config.v1+json", config.encode()),
        "layers": [blob("layer.v1.tar+gzip", pack(tar)) for tar in tars],
    }
    entry = blob("manifest.v1+json", json.dumps(manifest).encode()) | {"platform": platform}
    index = folder / "index.json"
    earlier = json.loads(index.read_text())["manifests"] if index.exists() else []
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": [*earlier, entry]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def blobs(layout):
    return {path.name: path.stat() for path in (layout / "blobs/sha256").iterdir()}


def seed(cache, locks=LOCKS, pins=()):
    """With the pinned tools, which Bazel gives a test, as that has no network."""
    given = {Path(path).name: Path(path) for path in os.environ.get("PINNED", "").split()}
    for pin in (*pins, *(pin for name in locks for pin in read_lock(lock_path(name)))):
        if not (path := cache / store.DOWNLOADS / pin.sha256 / "file").exists():
            path.parent.mkdir(parents=True)
            path.symlink_to((given[pin.file] if given else store.fetch(pin)).resolve())


class Tools:
    def __init__(self):
        self._programs = {name: installed(name) / "bin" / name for name in ("crane", "skopeo")}

    def skopeo(self, *words):
        words = [self._programs["skopeo"], "--insecure-policy", "--tmpdir=/tmp", *words]
        return subprocess.check_output(words)

    def copy(self, source, target, *options):
        plain = ("--src-tls-verify=false", "--dest-tls-verify=false")
        self.skopeo("copy", "--quiet", *plain, *options, source, target)

    def described(self, layout, *options):
        return json.loads(self.skopeo("inspect", *options, f"oci:{layout}"))

    def unpack(self, layout, root):
        """crane applies the layers, from the form that `docker load` reads."""
        root.mkdir()
        script = 'tar -cC "$1" blobs manifest.json | "$0" export - - | tar -xpC "$2"'
        words = ["bash", "-o", "pipefail", "-c", f"{script} --no-same-owner"]
        subprocess.run([*words, self._programs["crane"], layout, root], check=True)
        return root

    def registry(self, log):
        return Registry(self._programs["crane"], log)


class Registry:
    def __init__(self, crane, log):
        self._log = log
        with log.open("w") as out:
            words = [crane, "registry", "serve", "--address", "127.0.0.1:0"]
            self._process = subprocess.Popen(words, stderr=out)
        while not (port := re.search(r"port (\d+)\n", log.read_text())):
            assert self._process.poll() is None, log.read_text()
        self.address = f"127.0.0.1:{port[1]}"

    def uploads(self):
        return re.findall(
            r"PUT /v2/\S+/blobs/uploads/\S+digest=sha256%3A(\w+)", self._log.read_text()
        )

    def stop(self):
        self._process.kill()
        self._process.wait()


def entering(root, settings, *options):
    """The start of a command that sees the unpacked image alone, as a user id with no name."""
    bwrap = runfile("BWRAP") if "BWRAP" in os.environ else "bwrap"
    variables = (("--setenv", *line.split("=", 1)) for line in settings["Env"])
    return [
        *(bwrap, "--unshare-all", "--uid", "4321", "--gid", "4321"),
        *("--bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--chdir", "/", "--clearenv"),
        *(word for variable in variables for word in variable),
        *options,
    ]
