"""Podman loads and runs an image of the toy engine."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import images, toy

from enginekiln.fetch.toolchains import installed

LIBRARIES = (
    "c.so.6 dl.so.2 gcc_s.so.1 m.so.6 pthread.so.0 resolv.so.2 rt.so.1 stdc++.so.6 util.so.1"
)
# `sh` has no RPATH of ours, so the libraries that it preloads must be in the system's folders.
SYSTEM = """set -e
test -z "$(LD_PRELOAD='libxcb.so.1 libnuma.so.1 libgomp.so.1 libz.so.1' sh -c : 2>&1)"
tar --version; numactl --show || test $? = 1
curl -s file:///etc/ssl/certs/ca-certificates.crt
"""


@pytest.fixture(params=["alone", "on a base"])
def base(request, project):
    """This machine's glibc and `sh`, with no certificates and no other library or program."""
    if request.param == "alone":
        return ()
    listed = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    found = dict(re.findall(r"\tlib(\S+) \(libc6,x86-64.*\) => (\S+)", listed))
    paths = [*(found[name] for name in LIBRARIES.split()), "/lib64/ld-linux-x86-64.so.2", "/bin/sh"]
    files = {path[1:]: Path(path).read_bytes() for path in paths}
    return "--base", images.write_layout(project.root / "base", files)


def test_it_runs_as_root_and_as_another_user_with_the_manuals_mounts(build, podman, base, tmp_path):
    name = podman.load(build(*base))
    assert name == "localhost/toy:sm120"
    for user in (0, 4321):
        (cache := tmp_path / f"cache-{user}").mkdir()
        (models := tmp_path / f"models-{user}").mkdir()
        (models / "downloaded").touch()
        for folder in (cache, models):
            folder.chmod(0o777)
        mounts = "-v", f"{cache}:/cache", "-v", f"{models}:/root/.cache/huggingface"
        reply = podman.run(f"--user={user}", "--read-only", *mounts, name, "a/model")
        assert json.loads(reply) == [["serve", "a/model"], ["downloaded", f"written-by-{user}"]]
        assert [path.name for path in cache.rglob("written-*")] == [f"written-by-{user}"]
        reply = podman.run(f"--user={user}", "-v", f"volume-{user}:/cache", name)
        assert json.loads(reply) == [["serve"], [f"written-by-{user}"]]
    printed = podman.run("--entrypoint=sh", name, "-c", SYSTEM)
    assert all(words in printed for words in ("GNU tar", "physcpubind", "BEGIN CERTIFICATE"))


def test_it_obeys_what_the_lane_declares(build, podman):
    declared = """\
command: [--port, 8000]
user: "4321"
workdir: /srv
files: {/srv: {owner: 4321}, /srv/health: patches/toy/series}
healthcheck: {test: [CMD, curl, -sf, --retry, 60, --retry-all-errors, "127.0.0.1:8000/health"]}
"""
    name = podman.load(build(declared=declared), "blobs", "manifest.json")
    container = podman.run("--detach", "--health-interval=disable", name)
    podman("healthcheck", "run", container)
    (described,) = json.loads(podman("inspect", container))
    assert described["State"]["Health"]["Log"][0]["Output"].strip() == "fix.patch"
    assert podman("exec", container, "sh", "-c", "touch own && id -u") == "4321"


def test_rdma_and_ffmpeg_take_one_setting_each(build, podman, base):
    name = podman.load(build(*base, declared="packages: [rdma-core, ffmpeg]"))
    script = """set -e
    test -z "$(LD_PRELOAD='libibverbs.so.1 libmlx5.so.1 libavdevice.so' sh -c : 2>&1)"
    ibv_devices 2>&1 || true
    ffmpeg -v error -f lavfi -i testsrc=duration=1:rate=7 /cache/a.mp4
    ffprobe -v error -count_frames -show_entries stream=nb_read_frames /cache/a.mp4
    """
    printed = podman.run("--user=4321", "--entrypoint=sh", name, "-c", script)
    assert re.search("node GUID|Failed to get IB devices", printed)
    assert "nb_read_frames=7" in printed


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.13", "3.14", "3.15"])
def test_another_python_runs_with_its_own_bytecode(project, build, podman, version):
    project.run("pin", "toy", "toy", "--python", version)
    modules = "bz2, ctypes, curses, decimal, lzma, readline, sqlite3, ssl, uuid, zlib, vllm.engine"
    script = f"import {modules}, sys; print(sys.version, vllm.engine.step_5())"
    line = f"python3 -v -c '{script}' 2>&1"
    printed = podman.run("--entrypoint=sh", name := podman.load(build()), "-c", line)
    assert re.search(rf"(?m)^{version}\..* 55$", printed)
    assert re.search(rf"engine\.cpython-{version.replace('.', '')}\.pyc matches", printed)
    assert json.loads(podman.run(name))[0] == ["serve"]


def test_its_programs_start_on_a_cpu_without_avx(build, tmp_path):
    root = images.Tools().unpack(build(), tmp_path / "root")

    def run(program, *words):
        start = [shutil.which("qemu-x86_64") or "qemu-x86_64", "-cpu", "Nehalem", "-L", root]
        return subprocess.check_output([*start, root / program, *words], env={}, text=True)

    levels = re.findall(r"x86-64-v(\d) \(supported", run("lib64/ld-linux-x86-64.so.2", "--help"))
    assert levels == ["2"]
    script = (
        "import os, ssl, vllm.engine as e; print(os.confstr('CS_GNU_LIBC_VERSION'), e.step_5())"
    )
    assert run("opt/enginekiln/bin/python3", "-c", script) == "glibc 2.34 55\n"
    assert run("usr/bin/bash", "-c", "echo $((6 * 7))") == "42\n"


def test_an_arm_images_python_and_curl_start(project, build, tmp_path):
    toy.publish(project.index, cpu="aarch64")
    project.run("pin", "toy", "toy", "--cpu", "aarch64")
    root = images.Tools().unpack(build("--cpu", "aarch64"), tmp_path / "root")
    start = [installed("qemu") / "bin/qemu-execve-aarch64", "-L", root]
    for words, expected in {
        ("bin/python3", "-c", "import vllm.engine as e; print(e.step_5())"): "55",
        ("tools/curl", "-s", f"file://{root}/etc/group"): "root:x:0:",
    }.items():
        command = [*start, root / "opt/enginekiln" / words[0], *words[1:]]
        assert subprocess.check_output(command, env={}, text=True).startswith(expected)
