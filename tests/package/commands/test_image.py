"""Images with our own Python and a lane's whole runtime."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import images, toy
from support.attestation import require_valid

from enginekiln.base.folders import lock_path
from enginekiln.lanes.target import Target

SITE = "opt/enginekiln/lib/python3.12/site-packages"
SERVER = """import getpass, json, os, sys
from vllm import engine
def main():
    open(os.path.expanduser("~/.cache/written"), "w")
    print(json.dumps([sys.argv[1:], engine.step_5(), getpass.getuser(), os.getuid()]))
"""
GONE = "GONE = 1\n"
AS_TRITON_DOES = """import ctypes, shutil, sqlite3, ssl, subprocess, sysconfig, zoneinfo
subprocess.run(["/sbin/ldconfig", "-p"], check=True)
assert ssl.create_default_context().cert_store_stats()["x509_ca"] and zoneinfo.ZoneInfo("UTC")
open("/tmp/m.c", "w").write("#include <Python.h>\\nint minor(void) { return PY_MINOR_VERSION; }")
headers = sysconfig.get_path("include")
for compiler in ("gcc", "c++ -xc"):
    subprocess.check_call(f"{compiler} /tmp/m.c -shared -fPIC -I{headers} -o /tmp/m.so", shell=True)
print(ctypes.CDLL("/tmp/m.so").minor(), ctypes.CDLL("libstdc++.so.6")._name)
"""


@pytest.fixture
def lane(project, tools):
    files = toy.PACKAGE | {"vllm/cli.py": SERVER, "vllm/old/gone.py": GONE}
    toy.publish(project.index, changes=files)
    points = {"vllm-9.0.dist-info/entry_points.txt": "[console_scripts]\nvllm = vllm.cli:main\n"}
    toy.write_wheel(project.index, files | toy.WHEEL_ONLY | points, requires=["torch", "odd"])
    toy.write_wheel(project.index, {"torch/__init__.py": ""}, "torch", "2.0")
    odd = {
        "odd/" + "long " * 40 + "é.txt": "",
        "odd/template.py": "{{ not python",
        "odd-1.0.data/scripts/odd": "#!python\nprint('odd')\n",
        "odd-1.0.data/data/share/odd.txt": "data",
        "odd-1.0.data/platlib/odd/plat.py": "PLAT = 1\n",
    }
    toy.write_wheel(project.index, odd, "odd", "1.0")
    gone = toy.diff("vllm/old/gone.py", GONE, None)
    return toy.Lane(project, fix=toy.engine_diff("return 5", "return 55"), gone=gone)


def build(project, *options, spec="toy", out="image", expect=0):
    done = project.run(
        "image", spec, "--arch", "sm120", "-o", out, "--json", *options, expect=expect
    )
    return done.stderr if expect else json.loads(done.stdout)["digest"]


def enter(project, tools):
    root = tools.unpack(project.root / "image", project.root / "root")
    settings = tools.described(project.root / "image", "--config")["config"]

    def run(*words, entry=settings["Entrypoint"]):
        start = images.entering(root, settings)
        return subprocess.check_output([*start, *entry, *words], text=True).strip()

    return root, run


def test_it_serves_as_any_user_and_holds_what_pip_would_install(project, tools, lane):
    digest = build(project)
    root, run = enter(project, tools)
    reply = json.loads(run("model", "--port", "1"))
    assert reply == [["serve", "model", "--port", "1"], 55, "enginekiln", 4321]
    assert (root / "cache/home/.cache/written").exists()
    assert (root / "cache").stat().st_mode & 0o7777 == 0o1777
    assert run("-c", AS_TRITON_DOES, entry=["python3"]).endswith("12 libstdc++.so.6")
    assert run(entry=["odd"]) == "odd"
    programs = "tar -cC /etc hosts | tar -xC /tmp && type numactl >&2 && curl -s file:///tmp/hosts"
    assert run("-c", programs, entry=["sh"]).startswith("127.0.0.1 localhost")
    # Nothing was compiled at that start, so no file is newer than the image.
    assert {p.stat().st_mtime for p in (root / "opt").rglob("*.pyc")} == {315_619_200}
    assert (root / SITE / "vllm/__pycache__/engine.cpython-312.pyc").exists()
    assert not (root / SITE / "vllm/old").exists()

    def files(site):
        own = ("RECORD", "INSTALLER", "REQUESTED", "README.txt")
        found = (p for p in site.rglob("*") if p.is_file() and p.suffix != ".pyc")
        return {p.relative_to(site): p.read_bytes() for p in found if p.name not in own}

    assert files(root / SITE) == files(
        project.install().parents[1] / "lib/python3.12/site-packages"
    )
    assert (root / "opt/enginekiln/share/odd.txt").read_text() == "data"
    check = (
        "import importlib.metadata as m; print(all(f.locate().exists() for f in m.files('odd')))"
    )
    assert run("-c", check, entry=["python"]) == "True"

    # A file that a user mounts over ours is not masked by its bytecode.
    (mounted := root / SITE / "vllm/engine.py").write_text(toy.ENGINE.replace("n 5", "n 66"))
    os.utime(mounted, (315_619_200, 315_619_200))
    assert json.loads(run())[1] == 66

    bill, statement = require_valid(project.root / "image")
    assert statement["subject"] == [{"name": "toy", "digest": {"sha256": digest[7:]}}]
    components = {part["name"]: part for part in bill["components"]}
    assert {"torch", "odd", "python", "bash"} <= components.keys()
    assert components["openssl"]["licenses"][0]["expression"] == "Apache-2.0"
    assert all(part.get("licenses") for part in bill["components"] if "conda" in part["purl"])
    glibcs = [part["cpe"] for part in bill["components"] if ":glibc:" in part.get("cpe", "")]
    assert glibcs == ["cpe:2.3:a:gnu:glibc:2.34:*:*:*:*:*:*:*"]
    patches = components["vllm"]["pedigree"]["patches"]
    assert [patch["diff"]["url"] for patch in patches] == ["fix.patch", "gone.patch"]


def test_a_recipes_image_serves_its_model_with_no_arguments(project, tools, lane):
    (project.root / "recipes").mkdir()
    (project.root / "recipes/chat.yaml").write_text(
        "lane: toy\nmodel: a $(model)\n"
        "args: [--port, 9000, --note, a --host b --port 1, --share, 0.90]\n"
        "env: {USER: other}\nwithout: [fix]\n"
    )
    build(project, spec="chat")
    _, run = enter(project, tools)
    words = ["serve", "a $(model)", "--port", "9000", "--note", "a --host b --port 1"]
    words += ["--share", "0.90", "--host", "0.0.0.0"]
    assert json.loads(run()) == [words, 5, "other", 4321]
    assert json.loads(run("--share", "1"))[0] == [*words, "--share", "1"]
    settings = tools.described(project.root / "image", "--config")["config"]
    assert "9000/tcp" in settings["ExposedPorts"]


DECLARED = """\
env: {FAST: 1, PATH: "/srv/bin:$PATH"}
files:
  /srv/bin/start: tools/start.sh
  /bin/templates: templates
  /tmp/large: {from: large, mode: 600, owner: 7}
entrypoint: [start]
command: [idle]
workdir: /srv
user: "7"
labels: {team: a}
healthcheck: {test: [CMD, "true"], interval: 1m30s, retries: 2}
"""


def test_a_lane_declares_its_image_and_a_recipe_adds_to_that(project, tools, lane):
    for name, text in {
        "images/toy.yaml": DECLARED,
        "tools/start.sh": '#!/bin/sh\necho $FAST $(cat /bin/templates/chat.jinja) "$@"\n',
        "templates/chat.jinja": "first",
        "large": os.urandom(600_000).hex(),
        "recipes/chat.yaml": "lane: toy\nmodel: m\nenv: {FAST: 2}\n",
    }.items():
        (project.root / name).parent.mkdir(exist_ok=True)
        (project.root / name).write_text(text)
    build(project)
    before, config = (
        images.blobs(image := project.root / "image"),
        tools.described(image, "--config"),
    )
    wanted = {"Entrypoint": ["start"], "Cmd": ["idle"], "WorkingDir": "/srv", "User": "7"}
    assert wanted.items() <= config["config"].items()
    raw = tools.described(image, "--config", "--raw")["config"]
    assert raw["Healthcheck"] == {"Test": ["CMD", "true"], "Interval": 90 * 10**9, "Retries": 2}

    assert "has an entry point of its own" in build(project, spec="chat", expect=1)
    with (project.root / "recipes/chat.yaml").open("a") as recipe:
        recipe.write("image: {entrypoint: [start], labels: {model: m}}\n")
    (project.root / "templates/chat.jinja").write_text("second")
    build(project, spec="chat")
    assert sum(s.st_size for n, s in images.blobs(image).items() if n not in before) < 20_000
    assert tools.described(image)["Labels"] == {"team": "a", "model": "m"}
    root, run = enter(project, tools)
    assert run() == "2 second m --host 0.0.0.0"
    assert (root / "bin").is_symlink()
    assert [(root / p).stat().st_mode & 0o7777 for p in ("tmp", "tmp/large")] == [0o1777, 0o600]


def test_declared_packages_must_be_pinned_and_are_linked_into_the_system(project, tools, lane):
    (project.root / "images").mkdir()
    (project.root / "images/toy.yaml").write_text("packages: [zstd]")
    assert "Pin them with `enginekiln pin toy --cpu x86_64`" in build(project, expect=1)
    lock = json.loads(lock_path("zstd").read_text())
    (path := project.root / "images/toy.x86_64.lock").write_text(json.dumps(lock))
    assert "does not pin the system packages" in build(project, expect=1)
    path.write_text(json.dumps(lock | {"conda": ["zstd"]}))
    build(project)
    _, run = enter(project, tools)
    assert run("-c", "echo back | zstd | zstd -d", entry=["sh"]) == "back"
    assert "give a SPEC" in project.run("pin", "toy", "--with", "odd", expect=2).stderr


@pytest.mark.parametrize(
    ("lane_name", "text", "words"),
    [
        ("toy", "env: {PATH: /usr/bin}", "PATH lacks /opt/enginekiln/bin"),
        ("toy", f"files: {{/{SITE}/vllm/engine.py: images/toy.yaml}}", "make it a patch"),
        ("toy", "{env: {PYTHONPATH: /a/}, files: {/a/vllm.py: images/toy.yaml}}", "it a patch"),
        ("toy", "files: {/etc/hosts/a: images/toy.yaml}", "has a file at /etc/hosts"),
        ("toy", "files: {/etc: images/toy.yaml}", "has a folder at /etc"),
        ("sglang", "user: 7", "is for a built-in lane"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, tools, lane, lane_name, text, words):
    (project.root / "images").mkdir()
    (project.root / f"images/{lane_name}.yaml").write_text(text)
    assert words in build(project, spec=lane_name, expect=1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [("cuda>=13.0 brand=tesla,driver>=535,driver<536",) * 2, ("cuda>=12.4", "cuda>=13.0")],
)
def test_a_base_for_the_same_cuda_keeps_its_list_of_drivers(given, expected):
    variables = Target().backend.container_variables("13.0", {"NVIDIA_REQUIRE_CUDA": given})
    assert variables["NVIDIA_REQUIRE_CUDA"] == expected


def test_an_edit_makes_and_pushes_one_layer(project, tools, lane, registry):
    image, name = project.root / "image", f"{registry.address}/team/toy:v1"
    first = build(project, "--push", name)
    before, sent = images.blobs(image), registry.uploads()
    (lane.patches / "fix.patch").write_text(toy.engine_diff("return 5", "return 56"))
    second = build(project, "--push", name)
    after, described = images.blobs(image), tools.described(image)
    assert first != second == described["Digest"]
    new = after.keys() - before.keys()
    assert len(new) == 3, "a layer, the configuration and the manifest"
    assert described["Layers"][-1][7:] in new
    assert sorted(registry.uploads()[len(sent) :]) == sorted(new - {second[7:]})
    kept = [layer[7:] for layer in described["Layers"][:-1]]
    assert all(os.path.samestat(before[n], after[n]) for n in kept)
    tools.copy(f"docker://{name}", f"oci:{project.root}/pulled")
    assert images.blobs(project.root / "pulled").keys() == after.keys()


def test_a_damaged_layer_in_the_cache_is_made_again(project, tools, lane):
    first = build(project)
    layer = tools.described(project.root / "image")["Layers"][-2][7:]
    (cached,) = Path(project.environment["ENGINEKILN_CACHE"]).glob(f"images/*/**/{layer}")
    cached.chmod(0o644)
    with cached.open("r+b") as blob:
        blob.write(b"!")
    shutil.rmtree(project.root / "image")
    assert build(project) == first
    assert images.digest((project.root / "image/blobs/sha256" / layer).read_bytes())[7:] == layer


def test_sglang_takes_flags_or_a_command(project, tools):
    files = {"sglang/__init__.py": "", "sglang/launch_server.py": "import sys; print(sys.argv[1:])"}
    toy.write_wheel(project.index, files, "sglang", "9.0")
    build(project, spec="sglang==9.0")
    _, run = enter(project, tools)
    assert run("--model-path", "m") == "['--model-path', 'm']"
    assert run("python3", "-m", "sglang.launch_server", "--", "x") == "['--', 'x']"


def test_a_base_image_replaces_the_system_layer(project, tools, lane):
    settings = {"Env": ["PATH=/mine", "KEPT=1"], "Cmd": ["bash"], "User": "7"}
    files = images.system() | images.python() | {"bin/curl": "its own"}
    base = images.write_layout(project.root / "base", files, **settings)
    build(project, out="plain")
    build(project, "--base", "base")
    theirs, plain, ours = (tools.described(project.root / n) for n in ("base", "plain", "image"))
    assert ours["Layers"][0] == theirs["Layers"][0]
    assert len({*plain["Layers"]} - {*ours["Layers"]}) == 2, "the system, and the links into it"
    root = tools.unpack(project.root / "image", project.root / "root")
    for link in ("etc/ssl/certs/ca-certificates.crt", "usr/lib/libxcb.so.1", "usr/bin/tar"):
        assert (root / str((root / link).readlink()).lstrip("/")).is_file()
    assert (root / "bin/curl").read_text() == "its own"
    assert not (root / "usr/bin/curl").is_symlink()
    config = tools.described(project.root / "image", "--config")["config"]
    assert {"PATH=/opt/enginekiln/bin:/mine", "KEPT=1", "NVIDIA_VISIBLE_DEVICES=all"} <= {
        *config["Env"]
    }
    assert (config["User"], config.get("Cmd")) == ("7", None)
    bill, _ = require_valid(project.root / "image")
    assert bill["components"][0]["version"] == theirs["Digest"]
    assert str(base.parent) not in json.dumps(bill)


def test_a_shared_file_is_the_right_wheels_whatever_the_order_of_layers(project, tools):
    toy.publish(project.index, requires=["zbase", "nvidia-top"])
    for name, needs in (("zbase", []), ("nvidia_top", ["zbase"])):
        toy.write_wheel(project.index, {"shared/file.py": f"{name} = 1\n"}, name, "1.0", needs)
    toy.Lane(project)
    build(project)
    root = tools.unpack(project.root / "image", project.root / "root")
    assert (root / SITE / "shared/file.py").read_text() == "nvidia_top = 1\n"


def test_a_bases_python_settings_do_not_hide_the_runtime(project, tools, lane):
    def variables_on(folder):
        files = images.system() | {"src/vllm/__init__.py": "", "plugins/mine.py": ""}
        given = [f"PYTHONPATH=/{folder}", "PYTHONHOME=/usr"]
        build(project, "--base", images.write_layout(project.root / folder, files, Env=given))
        variables = tools.described(project.root / "image", "--config")["config"]["Env"]
        return [line for line in variables if line.startswith("PYTHON")]

    assert variables_on("plugins") == ["PYTHONPATH=/plugins"]
    assert variables_on("src") == [f"PYTHONPATH=/{SITE}:/src"]
    in_front = {"u/lib/python3.12/site-packages/torch.py": ""}
    images.write_layout(project.root / "user", images.system(), in_front, Env=["PYTHONUSERBASE=/u"])
    assert "may import torch from /u/lib/" in build(project, "--base", "user", out="no", expect=1)


def test_a_base_that_does_not_fit_is_refused(project, lane):
    other = toy.write_wheel(project.root, toy.PACKAGE, version="8.0")
    for number, (files, options, words) in enumerate(
        [
            (images.system(cpu="aarch64"), {"architecture": "arm64"}, "Give --cpu aarch64"),
            (images.system(31), {}, "has glibc 2.31, and the runtime needs glibc 2.34"),
            ({"lib/ld-musl-x86_64.so.1": ""}, {}, "has no glibc"),
            (images.system() | images.python("3.10"), {}, "has Python 3.10"),
            (images.system() | {"opt": images.Link("/srv")}, {}, "/opt is no folder"),
            (images.system() | images.as_installed(other), {}, "has its own vllm 8.0"),
        ]
    ):
        base = images.write_layout(project.root / f"base{number}", files, **options)
        assert words in build(project, "--base", base, expect=1)
    assert not [*project.root.glob("*image*")]


def test_a_failed_build_and_a_users_folder_stay_as_they_were(project, lane):
    build(project)
    index = (project.root / "image/index.json").read_bytes()
    (lane.patches / "fix.patch").write_text(toy.engine_diff("a", "b", "a\n"))
    assert "fix.patch" in build(project, expect=1)
    assert (project.root / "image/index.json").read_bytes() == index
    (project.root / "image/notes.txt").write_text("mine")
    assert "Give -o another folder" in build(project, expect=1)
    assert [path.name for path in project.root.glob("*image*")] == ["image"]
