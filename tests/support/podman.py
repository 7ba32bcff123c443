"""The pinned Podman, with its storage in a test's folder, and with no network."""

import json
import os
import re
import subprocess
import tempfile

from enginekiln.base.folders import required_lock, tool_folder
from enginekiln.fetch.toolchains import unpacked

LOCK = required_lock("podman")


def _relocate(folder):
    """runc finds its libraries by an absolute path, which conda writes when it installs."""
    data, own = (runc := folder / "bin/runc").read_bytes(), bytes(tool_folder(LOCK) / "lib")
    runc.write_bytes(
        re.sub(rb"(?<=\0)/[\w/]+_placehold[^\0]*", lambda x: own.ljust(len(x[0]), b"\0"), data)
    )


class Podman:
    def __init__(self, folder):
        folder.mkdir()
        tools = unpacked(LOCK, finish=_relocate)
        (settings := folder / "containers.conf").write_text(
            '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n'
            f'[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nruntime = "runc"\n'
            'infra_image = "localhost/pause:sm120"\n'
            f'conmon_path = ["{tools}/bin/conmon"]\ntmp_dir = "{folder}/tmp"\n'
            f'image_copy_tmp_dir = "{folder}"\n[engine.runtimes]\nrunc = ["{tools}/bin/runc"]\n'
            f'[network]\nnetwork_config_dir = "{folder}/networks"\n'
        )
        (policy := folder / ".config/containers/policy.json").parent.mkdir(parents=True)
        policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        self._variables = os.environ | {"CONTAINERS_CONF": str(settings), "HOME": str(folder)}
        # Podman limits the length of the second folder's path.
        self._running = tempfile.TemporaryDirectory(dir="/tmp")
        self._start = ["unshare", "--net", tools / "bin/podman", "--root", folder / "root"]
        self._start += ["--runroot", self._running.name]
        self._start += ["--storage-driver=overlay", "--storage-opt=overlay.skip_mount_home=true"]

    def __call__(self, *words, stdin=None):
        words = [*self._start, *words]
        done = subprocess.run(
            words, stdin=stdin, env=self._variables, capture_output=True, text=True, check=False
        )
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout.strip()

    def load(self, layout, *members):
        """As the manual does it. Gives the image's name."""
        with subprocess.Popen(
            ["tar", "-chC", layout, *(members or ".")], stdout=subprocess.PIPE
        ) as tar:
            return self("load", "--quiet", stdin=tar.stdout).rpartition(" ")[2]

    def run(self, *words):
        return self("run", "--rm", "--network=none", "--pull=never", *words)

    def remove(self):
        self("rm", "--all", "--force", "--time=0")
        self("rmi", "--all", "--force")
        self._running.cleanup()
