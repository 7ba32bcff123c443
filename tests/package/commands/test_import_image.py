"""Tests `import LANE oci:IMAGE`, on images that are written here with a builder's history."""

import json
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML
from support import fatbins, images, toy
from support.built_images import SITE, BuiltImages, copy, deleted, run, site
from support.dockerfiles import engine_with

from enginekiln.fetch.pin import Pin
from enginekiln.importer.images.history import read_history
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.system_packages import pinned
from enginekiln.oci.image import Image

ENGINE = "vllm/engine.py"
TOKEN = "hf_" + "a1B2" * 9


@pytest.fixture
def built(project, importer, capsys):
    return BuiltImages(project, capsys)


def declared(built):
    return YAML(typ="base").load(built.root / "images/toy.yaml")


def edit(*pairs):
    return site({ENGINE: engine_with(*pairs)})


def test_each_layer_of_an_image_with_no_history_is_a_patch(built):
    layers = [images.system(), built.installed("vllm", "models==2.0", "spare==2.0")]
    layers += [edit((1, 10)), site({"vllm/extra.py": "NEW = 1\n"})]
    built.command("import", "toy", f"oci:{images.write_layout(built.root / 'bare', *layers)}")
    assert built.printed.endswith("No difference is left.\n")
    assert built.series() == ["edit-engine.patch", "edit-extra.patch"]
    files = built.built()
    assert (files[ENGINE].decode(), files["vllm/extra.py"]) == (engine_with((1, 10)), b"NEW = 1\n")


def test_patches_are_named_from_the_history_and_hold_only_what_lasts(built):
    first = edit((1, 10)) | site({f"{ENGINE}.orig": toy.ENGINE, "vllm/__pycache__/x.pyc": "\0"})
    steps = [
        copy("fix_keep_alive.py /tmp/", {"tmp/fix_keep_alive.py": ""}),
        (f"RUN |1 HF_TOKEN={TOKEN} /bin/sh -c python3 /tmp/fix_keep_alive.py # buildkit", first),
        run("half", site({ENGINE: "def broken(:\n", "vllm/scratch.py": ""})),
        run("curl https://me:pw@host/pr-12.diff | patch -p1", edit((1, 10), (2, 20))),
        run("rm x", deleted(f"{SITE}/vllm/scratch.py", f"{SITE}/vllm/vendored.py")),
        copy("hook.pth net.py .", site({"hook.pth": "import os\n", "models/net.py": "OWN = 1\n"})),
    ]
    assert built.take(image := built.write(*steps)) == {}
    names = ["fix-keep-alive", "pr-12", "edit-vendored", "copy-hook"]
    assert built.series() == [f"{name}.patch" for name in names]
    assert built.series("toy/models") == ["copy-net.patch"]
    files = built.built()
    assert files[ENGINE].decode() == engine_with((1, 10), (2, 20))
    assert files["hook.pth"] == b"import os\n"
    assert not files.keys() & {"vllm/vendored.py", "vllm/scratch.py", f"{ENGINE}.orig"}
    assert built.built("toy/models")["models/net.py"] == b"OWN = 1\n"
    stored = built.stored()
    assert not any(TOKEN.encode() in data or b"me:pw" in data for data in stored.values())
    assert (built.take(image), built.report["written"], built.stored()) == ({}, [], stored)
    built.take(built.write(*steps, run("sh more.sh", edit((1, 10), (2, 20), (3, 30)))))
    assert built.series()[4:] == ["more.patch"]
    assert "change vllm/engine.py in different ways" in built.refusal(
        built.write(run("x", edit((4, 5))))
    )
    assert built.take(built.write())[ENGINE]["how"].endswith("the lane's own patches change it")


def test_the_lock_follows_the_images_packages(built):
    own = toy.write_wheel(
        built.root, {"plugin/__init__.py": "A = 1\n"}, "plugin", "0.1", ["absent"]
    )
    built.publish("absent", "1.0", {"absent.py": ""})
    image = built.write(
        run("pip install 'sound<2'", built.installed("sound==1.0", "codec==1.0")),
        run("pip install --no-deps ./plugin", images.as_installed(own)),
        run("pip uninstall spare", built.uninstalled("spare==2.0")),
        run("sed net.py", site({"models/net.py": "VERSION = 1.5\n"})),
        base=built.base("vllm", "models==1.0", "spare==2.0"),
    )
    assert built.take(image) == {}
    assert built.versions() == {"models": "1.0", "sound": "1.0", "codec": "1.0", "plugin": "0.1"}
    overrides = {"sound": "sound==1.0", "plugin": own.name.replace("manylinux_2_28", "linux")}
    assert built.project.lock()["packages"] == overrides | {"spare": None, "absent": None}
    assert built.built("toy/models")["models/net.py"] == b"VERSION = 1.5\n"
    stored = toy.members(built.root / "third_party/wheels/toy" / overrides["plugin"])
    assert stored["plugin/__init__.py"] == b"A = 1\n"
    assert (built.take(image), built.report["written"]) == ({}, [])


def test_an_editable_plugin_becomes_a_wheel_unless_it_has_a_secret(built):
    info = f"{SITE}/my_plugin-1.0.dist-info"
    files = {
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: my-plugin\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n",
        f"{info}/RECORD": "".join(
            f"{info[len(SITE) + 1 :]}/{n},,\n" for n in ("METADATA", "WHEEL")
        ),
        f"{info}/top_level.txt": "hooks\n",
        f"{info}/direct_url.json": json.dumps({"url": "file:///p", "dir_info": {"editable": True}}),
        "p/hooks/__init__.py": "HOOK = 1\n",
    }
    left = built.take(built.write(run("pip install -e /p", files | {"p/hooks/.env": "A=1"})))
    assert "hooks/.env may be a secret" in left["my-plugin"]["how"]
    assert "my-plugin" not in built.versions()
    assert built.take(built.write(run("pip install -e /p", files))) == {}
    assert built.built("toy/my-plugin")["hooks/__init__.py"] == b"HOOK = 1\n"


def test_other_files_and_settings_go_to_the_lane(built):
    check = {"Test": ["CMD", "true"], "Interval": 30 * 10**9}
    script = f"#!/usr/bin/python3\nopen('/{SITE}/vllm/engine.py')\n"
    image = built.write(
        copy("chat.jinja /etc/serving/", {"etc/serving/chat.jinja": "{{ x }}", "tmp/left": ""}),
        copy("start /srv/bin/", {"srv/bin/start": script, "srv/bin/s": images.Link("start")}),
        run("useradd app", {"etc/passwd": "app:x:1000:100::/home/app:/bin/sh\n"}),
        "ENV FAST=1 PATH=/srv/bin:/usr/local/cuda/bin:/usr/bin",
        "LABEL team=a",
        Env=["FAST=1", "PATH=/srv/bin:/usr/bin", "CUDA_VERSION=13.0", "VLLM_USAGE_SOURCE=up"],
        Entrypoint=["start"],
        Cmd=["--port", "9"],
        User="app",
        WorkingDir="/work",
        Labels={"team": "a", "maintainer": "the base's"},
        ExposedPorts={"9/tcp": {}},
        Healthcheck=check,
    )
    left = built.take(image)
    assert {name: each["in_base"] for name, each in left.items()} == {
        "the variable CUDA_VERSION": True,
        "the label maintainer": True,
    }
    assert declared(built) == {
        "env": {"FAST": "1", "PATH": "/srv/bin:$PATH", "VLLM_USAGE_SOURCE": "up"},
        "files": {
            "/etc/serving/chat.jinja": "images/toy/etc/serving/chat.jinja",
            "/srv/bin/s": {"link": "start"},
            "/srv/bin/start": "images/toy/srv/bin/start",
            "/usr/bin/python3": {"link": "/opt/enginekiln/bin/python3.12"},
            f"/{SITE}": {"link": "/opt/enginekiln/lib/python3.12/site-packages"},
            "/work": {},
        },
        "entrypoint": ["start"],
        "command": ["--port", "9"],
        "workdir": "/work",
        "user": "1000:100",
        "labels": {"team": "a"},
        "healthcheck": {"test": ["CMD", "true"], "interval": "30s"},
        "ports": ["9/tcp"],
    }
    assert (built.root / "images/toy/srv/bin/start").read_text() == script
    built.take(image)
    assert built.report["written"] == []


def test_what_cannot_be_taken_is_listed_and_no_secret_is_stored_or_shown(built):
    apt = {f"var/lib/dpkg/info/{name}.list": "" for name in ("curl", "libodd1:amd64")} | {
        "var/lib/dpkg/info/odd.list": "/usr/bin\n/usr/bin/odd\n",
        "var/lib/apt/extended_states": "Package: libodd1\nArchitecture: x\nAuto-Installed: 1\n",
        "usr/bin/odd": "",
    }
    written = dict.fromkeys(("etc/odd.conf", "usr/share/own/t", "usr/share/odd/cache"), "")
    added = {"vllm/table.bin": "\0", "vllm/hf_token.txt": "x", "vllm/new.so": "\0"}
    left = built.take(
        built.write(
            run("apt-get install odd && cp t /usr/share/own/", apt | written),
            copy(
                ". /app",
                {"app/.env": "A=1", "app/s.sh": f"echo {TOKEN}", "app/w": bytes(10**7 + 1)},
            ),
            run(f"login --api-key {TOKEN}", site(added)),
            base=built.base("vllm", "models==2.0", "codec==1.0"),
            Env=[f"HF_TOKEN={TOKEN}"],
            Cmd=["--api-key", TOKEN],
        )
    )
    own = {name for name, each in left.items() if not each["in_base"]}
    settings = {"the variable HF_TOKEN", "the entry point"}
    assert own == {"odd", "/app/.env", "/app/s.sh", "/app/w", *added, *settings}
    assert left.keys() - own == {"codec", "spare"}
    assert list(declared(built)["files"]) == ["/etc/odd.conf", "/usr/share/own/t"]
    assert TOKEN not in built.printed + built.said + repr(built.stored())
    edited = site({ENGINE: f"{toy.ENGINE}KEY = '{TOKEN}'\n"})
    assert "which a patch would store" in built.refusal(built.write(run("x", edited)))


def test_a_file_that_would_have_no_effect_in_our_image_is_listed(built):
    record = f"{SITE}/spare-2.0.dist-info/RECORD"
    base = built.base()
    base[1][1][record] += b"../../../bin/spare,sha256=AAAA,3\n"
    base[1][1].update({"usr/local/bin/spare": "old", "usr/share/data": "the base's"})
    paths = ["usr/local/bin/spare", "usr/lib/python3.12/sitecustomize.py", "root/.config/vllm/a"]
    image = built.write(copy("a b", dict.fromkeys(paths, "cat /usr/share/data")), base=base)
    assert built.take(image).keys() == {f"/{path}" for path in (*paths, "usr/share/data")}


def test_a_virtual_environment_stays_out_except_for_what_is_added_later(built):
    packages = built.installed("vllm", "models==2.0", "spare==2.0")
    venv = {
        path.replace(SITE, "opt/v/lib/python3.12/site-packages"): packages[path]
        for path in packages
    }
    venv |= {
        "opt/v/pyvenv.cfg": "home = /py/bin",
        "opt/v/bin/python3": images.Link("/py/bin/python3"),
    }
    steps = [copy("--from=b / /", venv | {"py/bin/python3": "", "py/lib/os.py": ""})]
    steps.append(copy("go /opt/v/bin", {"opt/v/bin/go": "#!/opt/v/bin/python3\n"}))
    system = [("ADD rootfs.tar /", images.system()), 'CMD ["bash"]']
    assert built.take(built.write(*steps, base=system, Env=["PATH=/opt/v/bin"])) == {}
    assert declared(built) == {
        "env": {"PATH": "/opt/v/bin:$PATH"},
        "files": {
            "/opt/v/bin/go": "images/toy/opt/v/bin/go",
            "/opt/v/bin/python3": {"link": "/opt/enginekiln/bin/python3.12"},
        },
    }


def test_an_image_that_installs_the_engine_itself_has_no_base_with_one(built):
    system = [("ADD rootfs.tar /", images.system() | images.python()), 'CMD ["bash"]']
    packages = built.installed("vllm", "models==2.0", "spare==2.0", "codec==1.0")
    steps = [copy("t /srv/t", {"srv/t": "t"}), run("pip install", packages | edit((1, 10)))]
    assert built.take(built.write(*steps, 'ENTRYPOINT ["vllm" "serve"]', base=system)) == {}
    assert built.project.lock()["packages"] == {"codec": "codec==1.0"}
    assert list(declared(built)["files"]) == ["/srv/t"]
    assert built.built()[ENGINE].decode() == engine_with((1, 10))


def from_source(built, version="9.1.dev0+g1234567.d20260101", library=None):
    """The steps that clone the engine, patch it, and compile it in place."""
    sources = toy.PACKAGE | toy.SDIST_ONLY | {".git/HEAD": ""}
    info, url = (
        f"{SITE}/vllm-{version}.dist-info",
        {"url": "file:///src", "dir_info": {"editable": 1}},
    )
    install = {
        f"{info}/METADATA": f"Name: vllm\nVersion: {version}\n",
        f"{info}/direct_url.json": json.dumps(url),
        "src/vllm/_C.abi3.so": library or toy.WHEEL_ONLY["vllm/_C.abi3.so"],
        "src/vllm/vendored.py": toy.WHEEL_ONLY["vllm/vendored.py"],
    }
    return [
        run("git clone", {f"src/{name}": text for name, text in sources.items()}),
        run("git apply fast.diff", {f"src/{ENGINE}": engine_with((1, 10))}),
        run("pip install -e .", install | built.uninstalled("vllm")),
    ]


def test_an_engine_from_source_is_compared_with_the_lanes_base(built):
    library = fatbins.library(["sm_86"])
    left = built.take(built.write(*from_source(built, library=library)))
    assert built.series() == ["fast.patch"]
    assert built.built()[ENGINE].decode() == engine_with((1, 10))
    assert left.keys() == {"vllm", "vllm/_C.abi3.so"}
    assert "GPU code is for sm86, and ours is for sm120 sm80 sm90" in left["vllm/_C.abi3.so"]["how"]
    assert not (built.root / "images").exists()


def test_native_sources_count_only_as_they_were_compiled(built):
    clone, _, install = from_source(built, "9.0", fatbins.library(["sm_86"]))
    kernel = run("sed kernel.cu", {"src/csrc/kernel.cu": "// faster\n"})
    # This release has no CMake files, so the lane could not compile the change.
    assert "changes csrc/kernel.cu" in built.refusal(built.write(clone, kernel, install))
    assert list(built.take(built.write(clone, install, kernel))) == ["vllm/_C.abi3.so"]
    assert list(declared(built)["files"]) == ["/src/csrc/kernel.cu"]
    assert built.take(built.write(clone, kernel, from_source(built, "9.0")[2])) == {}
    assert built.report["patches"] == []


def test_apts_ffmpeg_becomes_a_pinned_package(built, monkeypatch):
    pin = Pin("ffmpeg", "7", "ffmpeg-7-0.conda", "0" * 64, "linux-64")
    monkeypatch.setattr("enginekiln.fetch.conda_solver.solve", lambda *_: [pin])
    apt = {"var/lib/dpkg/info/ffmpeg.list": "/bin/ffmpeg\n", "bin/ffmpeg": ""}
    assert built.take(built.write(run("apt-get install ffmpeg", apt))) == {}
    assert declared(built) == {"packages": ["ffmpeg"]}
    assert pinned(Lane.read(built.root / "third_party/lanes/toy.json"), None, "x86_64") == [pin]


def test_a_lane_on_the_base_image_takes_only_the_steps(built):
    base = built.base("vllm", "models==1.0", "spare==2.0", "codec==1.0")
    base[0][1]["etc/compat.conf"] = ""
    built.command("pin", "on", f"oci:{built.write(base=base, Env=['PATH=/usr/bin', 'NVARCH=x'])}")
    image = built.write(
        run("pip install sound", built.installed("sound==2.0")),
        run("fix", edit((1, 10)) | site({"codec.py": "OWN = 1\n"}) | deleted("etc/compat.conf")),
        base=base,
        Env=["PATH=/x:/usr/bin", "NVARCH=x"],
    )
    assert list(built.take(image, lane="on")) == ["/etc/compat.conf"]
    assert (built.series("on"), built.series("on/codec")) == (
        ["edit-engine.patch"],
        ["edit-codec.patch"],
    )
    assert built.project.lock("on")["packages"] == {"sound": "sound==2.0"}
    assert YAML(typ="base").load(built.root / "images/on.yaml") == {"env": {"PATH": "/x:/usr/bin"}}


def test_an_image_that_does_not_fit_is_refused_with_the_spec_that_would(built):
    built.publish("vllm", "8.0", toy.PACKAGE)
    built.publish("sglang", "1.0", {"sglang/__init__.py": ""})
    assert "has no sglang or vllm" in built.refusal(built.write(base=built.base("spare==1.0")))
    assert "`enginekiln pin NAME vllm==8.0`" in built.refusal(
        built.write(base=built.base("vllm==8.0"))
    )
    assert "pin NAME sglang==1.0`" in built.refusal(built.write(base=built.base("sglang==1.0")))
    assert "pin NAME vllm==7.3`" in built.refusal(built.write(*from_source(built, "7.4.dev2+g1")))
    ours = run("pip install", site({"vllm-9.0.dist-info/enginekiln.json": "{}"}))
    assert "enginekiln built the engine" in built.refusal(built.write(ours))
    both = built.write(run("pip install", built.installed("sglang==1.0") | edit((1, 10))))
    assert f"oci:{both}#/{SITE}/vllm for a lane of vllm==9.0" in built.refusal(both)
    assert "must be a whole lane" in built.refusal(both, lane="vllm==9.0", expect=2)
    assert "--skip has no effect" in built.refusal(both, "--skip", "2", expect=2)
    assert "there is no image" in built.refusal(built.root / "none")
    assert "is for aarch64" in built.refusal(built.write(architecture="arm64"))
    lost = site({ENGINE: "from vllm.vendored import ABSENT\n"})
    steps = [run("pip", built.installed("codec==1.0")), copy("a b", lost | {"srv/t": ""})]
    assert "ABSENT" in built.refusal(built.write(*steps, Env=["A=1"]))
    built.take(f"{both}#vllm")
    assert built.series() == ["edit-engine.patch"]


@pytest.mark.parametrize("program", ["docker", "podman"])
def test_a_bare_name_is_looked_up_in_the_local_stores(built, monkeypatch, program):
    with tarfile.open(archive := built.root / "saved.tar", "w") as tar:
        tar.add(built.write(run("fix", edit((1, 10)))), ".")
    has_it = f'case "$1" in image) echo sha256:{"1" * 64};; save) cp {archive} "$3";; esac'
    for name in ("docker", "podman"):
        (path := built.root / "bin" / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{has_it if name == program else 'echo unknown >&2; exit 1'}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{built.root}/bin:{os.environ['PATH']}")
    assert built.take(f"of-{program}:v1") == {}
    assert built.series() == ["edit-engine.patch"]
    other = "containers-storage" if program == "docker" else "docker-daemon"
    assert "cannot read the image" in built.refusal(f"{other}:absent")


def history_of(*entries):
    layers = [None] * sum(not entry.get("empty_layer") for entry in entries)
    return read_history(Image("", True, "", {"history": list(entries)}, layers, str), 0, None)


@pytest.mark.parametrize(
    ("created_by", "text"),
    [
        ("|2 A=b c B= /bin/sh -c make it", "RUN make it"),
        (
            "RUN |1 KEY=x /bin/bash -o pipefail -c a | b # buildkit",
            "RUN /bin/bash -o pipefail -c a | b",
        ),
        ("RUN |1 KEY=x python3 a.py # buildkit", "RUN python3 a.py"),
        (f"/bin/sh -c #(nop) COPY file:{'a' * 64} in /srv/ ", "COPY to /srv/"),
        ("/bin/sh -c #(nop)  ENV A=1", "ENV A=1"),
    ],
)
def test_each_builders_history_is_read(created_by, text):
    assert history_of({"created_by": created_by}).steps[0].text == text


def test_podmans_mark_ends_the_base():
    marked = {"created_by": "ENV A=1", "empty_layer": True, "comment": "FROM localhost/base"}
    assert history_of({}, {}, marked, {}, marked).base_steps == 2


@given(st.text(), st.sampled_from(["", "RUN ", "|1 A=", "/bin/sh -c #(nop) ENV "]))
def test_any_history_gives_a_short_line_without_a_token(text, start):
    shown = history_of({"created_by": f"{start}{text} {TOKEN}"}).steps[0].text
    assert len(shown) <= 200
    assert "\n" not in shown
    assert TOKEN not in shown
