"""`oci:IMAGE`: an image that has the engine, plus one layer."""

import gzip
import json
import subprocess
import sys
import tarfile

import pytest
from support import images, toy
from support.attestation import require_valid
from support.images import SITE, Link

GONE = "GONE = 1\n"
PATCHED = toy.ENGINE.replace("return 5", "return 55")


@pytest.fixture
def engine(project, tools):
    """Its files in an image, and a series for it."""
    wheel = toy.publish(project.index, changes={"vllm/old/gone.py": GONE}, requires=["spare"])
    spare = toy.write_wheel(project.index, {"spare/__init__.py": "V = 1\n"}, "spare", "1.0")
    gone = toy.diff("vllm/old/gone.py", GONE, None)
    project.write_series(fix=toy.engine_diff("return 5", "return 55"), gone=gone)
    return images.as_installed(wheel) | images.as_installed(spare)


def build(project, spec, *options, out="image", expect=0):
    patches = ("--patches", "patches") if spec.startswith("oci:") else ()
    words = ("image", spec, *patches, "--arch", "sm120", "-o", out, "--json", *options)
    done = project.run(*words, expect=expect)
    assert not expect or not [*project.root.glob(f"*{out}*")]
    return done.stderr if expect else json.loads(done.stdout)["digest"]


def ask(code, *path):
    words = [sys.executable, "-BSc", code]
    variables = {"PYTHONPATH": ":".join(map(str, path)), "ENGINEKILN_SKIP_GPU_CHECK": "1"}
    return subprocess.check_output(words, env=variables, text=True).strip()


def test_the_result_is_the_image_and_one_small_layer(project, tools, engine):
    stale = [
        f"{SITE}/vllm/{n}.pyc"
        for n in ("old/__pycache__/gone.cpython-312", "__pycache__/engine.cpython-312.opt-1")
    ]
    lower = engine | dict.fromkeys(stale, "stale") | {f"{SITE}/vllm/hidden.py": ""}
    upper = {f"{SITE}/vllm/.wh.hidden.py": "", f"{SITE}/vllm/vendored.py": "THEIRS = 1\n"}
    settings = {"Entrypoint": ["theirs"], "Env": ["A=1"]}
    base = images.write_layout(project.root / "base", images.system(), lower, upper, **settings)
    build(project, "oci:base")
    image = project.root / "image"
    *theirs, ours = tools.described(image)["Layers"]
    assert theirs == tools.described(base)["Layers"]
    assert tools.described(image, "--config")["config"] == settings
    with tarfile.open(image / "blobs/sha256" / ours[7:]) as layer:
        names = {name.removeprefix(f"{SITE}/") for name in layer.getnames()}
    assert {"vllm/.wh.old", ".wh.vllm-9.0.dist-info", "vllm/engine.py"} <= names
    assert not {"vllm/_C.abi3.so", "vllm/vendored.py"} & names
    root = tools.unpack(image, project.root / "root")
    assert not any((root / path).exists() for path in stale)
    code = (
        "import importlib.metadata as m, vllm.engine as e, vllm.vendored as v\n"
        "print(e.step_5(), v.THEIRS, m.version('vllm')[:10], end=' ')\n"
        "print(all(f.locate().exists() for f in m.files('vllm')))"
    )
    assert ask(code, root / SITE) == "55 1 9.0+sm120. True"
    assert require_valid(image)[0]["components"][0]["type"] == "container"
    built = toy.members(project.wheel("oci:base", "--patches", "patches"))
    assert built["vllm/engine.py"].decode() == PATCHED
    assert "vllm/hidden.py" not in built


def test_every_form_of_an_image_gives_the_same_layer(project, tools, engine, registry):
    root, name = project.root, f"{registry.address}/team/base"
    base = f"oci:{images.write_layout(root / 'base', images.system(), engine)}"
    tools.copy(base, f"docker-archive:{root}/saved.tar:base:v1")
    tools.copy(base, f"oci-archive:{root}/oci.tar:v1")
    (root / "oci.tar.gz").write_bytes(gzip.compress((root / "oci.tar").read_bytes()))
    tools.copy(
        base, f"oci:{root}/tags:zstd", "--dest-compress-format=zstd", "--dest-force-compress-format"
    )
    tools.copy(f"oci:{images.write_layout(root / 'empty', {})}", f"oci:{root}/tags:other")
    tools.copy(base, f"docker://{name}:v1", "--format=v2s2")
    images.write_layout(root / "both", {}, architecture="arm64")
    images.write_layout(root / "both", images.system(), engine)

    def last_layer(spec):
        build(project, spec, "--push", f"{name}:patched")
        tools.copy(f"docker://{name}:patched", f"dir:{root}/verified")
        return tools.described(root / "image")["Layers"][-1]

    forms = ("saved.tar", "oci.tar.gz", "tags:zstd", "both", f"{name}:v1")
    assert {last_layer(f"oci:{form}") for form in forms} == {last_layer(base)}
    assert "Its tags: other zstd" in build(project, "oci:tags", out="no", expect=1)

    # A lane holds the digest, so it outlasts the tag and the registry.
    project.run("pin", "toy", f"oci:{name}:v1")
    pinned = json.loads(tools.skopeo("inspect", "--tls-verify=false", f"docker://{name}:v1"))
    assert project.lock()["wheel"]["location"].startswith(f"{name}@{pinned['Digest']}#")
    first = build(project, "toy")
    assert "Check the name" in build(project, f"oci:{name}:v2", out="no", expect=1)
    registry.stop()
    assert build(project, "toy") == first


def test_a_layer_may_end_with_its_last_file(project, engine):
    unfilled = images.tar_of(engine | {"last": "text"}).rstrip(b"\0")
    images.write_layout(project.root / "base", b"", unfilled)
    build(project, "oci:base")
    images.write_layout(project.root / "cut", unfilled[:-1])
    assert "its last file is cut off" in build(project, "oci:cut", out="no", expect=1)


def test_an_editable_install_behind_a_link(project, tools):
    info, code = f"{SITE}/sglang-9.0.dist-info", "PORT = 1\n"
    source = {"url": "file:///work/sglang/python", "dir_info": {"editable": True}}
    files = {
        "work": Link("/srv/work"),
        "srv/work/sglang/python/sglang/__init__.py": "",
        "srv/work/sglang/python/sglang/server.py": code,
        "srv/work/sglang/python/sglang/twin.py": Link(
            "srv/work/sglang/python/sglang/server.py", tarfile.LNKTYPE
        ),
        f"{SITE}/__editable__.sglang.pth": "/work/sglang/python\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: sglang\nVersion: 9.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n",
        f"{info}/RECORD": "__editable__.sglang.pth,,\n../../../bin/sglang,,\n"
        + "".join(f"sglang-9.0.dist-info/{n},,\n" for n in ("METADATA", "WHEEL", "RECORD")),
        f"{info}/direct_url.json": json.dumps(source),
    }
    images.write_layout(project.root / "base", files)
    project.write_series(fix=toy.diff("python/sglang/server.py", code, "PORT = 2\n"))
    build(project, "oci:base")
    root = tools.unpack(project.root / "image", project.root / "root")
    assert (root / "work").is_symlink()
    assert not (root / SITE / "sglang").exists()
    assert (root / "srv/work/sglang/python/sglang/server.py").read_text() == "PORT = 2\n"
    (new,) = (root / SITE).glob("sglang-*.dist-info")
    assert json.loads((new / "direct_url.json").read_text()) == source
    assert "../../../bin/sglang,,\n__editable__.sglang.pth,,\n" in (new / "RECORD").read_text()


def test_a_lanes_packages_and_a_companions_patches_are_in_the_layer(project, tools, engine):
    def release(name, version, *needs):
        files = {f"{name}/__init__.py": f"V = {version}\n", f"{name}/only_{version}.py": ""}
        return toy.write_wheel(project.index, files, name, f"{version}.0", needs)

    toy.publish(project.index, requires=["spare", "moved", "dropped"])
    files = images.as_installed(project.upstream) | {
        k: v for k, v in engine.items() if "spare" in k
    }
    for name in ("moved", "dropped"):
        files |= images.as_installed(release(name, 1))
    files[f"{SITE}/spare/__init__.py"] = "V = 1\nTHEIRS = 1\n"
    images.write_layout(project.root / "base", images.system(), files)
    release("moved", 2, "needed", "spare")
    release("needed", 1)
    project.run("pin", "toy", "oci:base", "--with", "moved==2.0", "--remove", "dropped")
    (series := project.patches / "toy/spare").mkdir(parents=True)
    fix = toy.diff("spare/__init__.py", "V = 1\nTHEIRS = 1\n", "V = 7\nTHEIRS = 1\n")
    (series / "fix.patch").write_text(fix)
    (series / "series").write_text("fix.patch\n")
    build(project, "toy")
    site = tools.unpack(project.root / "image", project.root / "root") / SITE
    assert ask("import moved, needed, spare; print(moved.V, needed.V, spare.V)", site) == "2 1 7"
    assert not [*site.glob("dropped*"), *site.glob("moved-1*"), *site.glob("moved/only_1.py")]


def checkout_of(engine, folder):
    return {k.replace(SITE, folder): v for k, v in engine.items() if k.startswith(f"{SITE}/vllm/")}


USER_SITE = "root/.local/lib/python3.12/site-packages"
AS_MODULE = {"Entrypoint": ["python3", "-m", "vllm"], "WorkingDir": "/src"}
LAUNCHER = {"usr/local/bin/vllm": "#!/usr/bin/python3\n"}


@pytest.mark.parametrize(
    ("more", "settings", "patched"),
    [
        ({}, {"Env": ["PYTHONPATH=/src"]}, "src"),
        ({}, AS_MODULE, "src"),
        (LAUNCHER, AS_MODULE | {"Entrypoint": ["vllm"]}, SITE),
        ({f"{SITE}/a.pth": "/src"}, {}, SITE),
        ({f"{USER_SITE}/a.pth": "/src"}, {}, "src"),
    ],
)
def test_the_copy_that_python_imports_is_patched(project, tools, engine, more, settings, patched):
    files = images.python() | engine | checkout_of(engine, "src") | more
    images.write_layout(project.root / "base", files, **settings)
    build(project, "oci:base")
    root = tools.unpack(project.root / "image", project.root / "root")
    assert [f for f in ("src", SITE) if (root / f / "vllm/engine.py").read_text() == PATCHED] == [
        patched
    ]


def test_an_install_that_may_not_be_the_one_that_runs_is_refused(project, tools, engine):
    in_home = {name.replace(SITE, USER_SITE): data for name, data in engine.items()}
    images.write_layout(project.root / "two", images.python(), engine, in_home)
    assert f"two#/{USER_SITE}/vllm\n" in build(project, f"oci:two#/{SITE}/vllm", expect=1)
    files = images.python() | engine | checkout_of(engine, "src")
    images.write_layout(project.root / "unsure", files, Cmd=["bash"], WorkingDir="/src")
    assert "may import vllm from /src/vllm" in build(project, "oci:unsure", expect=1)
    build(project, "oci:two")
    root = tools.unpack(project.root / "image", project.root / "root")
    assert (root / USER_SITE / "vllm/engine.py").read_text() == PATCHED


def test_a_removed_package_goes_from_every_site_folder(project, tools, engine):
    system = "usr/lib/python3/dist-packages"
    spare = {k.replace(SITE, system): v for k, v in engine.items() if "/spare" in k}
    images.write_layout(project.root / "base", images.python(), engine, spare)
    project.run("pin", "toy", "oci:base", "--remove", "spare")
    build(project, "toy")
    assert not [*tools.unpack(project.root / "image", project.root / "root").rglob("spare*")]
    debians = {f"{system}/Spare-1.0.egg-info/top_level.txt": "extra\n", f"{system}/extra.py": ""}
    images.write_layout(project.root / "apt", images.python(), engine, debians)
    project.run("pin", "toy", "oci:apt", "--remove", "spare")
    assert f"removes, from /{system}/extra" in build(project, "toy", out="no", expect=1)


def test_odd_files_that_container_runtimes_accept(project, tools, engine):
    links = {"etc/mtab": Link("/proc/mounts"), "etc/old": Link("etc/mtab", tarfile.LNKTYPE)}
    stale = images.as_installed(toy.write_wheel(project.root, {}, "vllm", "8.0"))
    images.write_layout(project.root / "base", engine, links, stale)
    *_, older, newer = build(project, "oci:base", expect=1).split()
    assert (older[-9:], newer[-9:]) == ("vllm==8.0", "vllm==9.0")
    build(project, newer)
    site = tools.unpack(project.root / "image", project.root / "root") / SITE
    assert [path.name[:9] for path in site.glob("vllm-*")] == ["vllm-9.0+"]
    images.write_layout(project.root / "latin", engine | {f"{SITE}/vllm/caf\udce9.txt": ""})
    assert "Rename or remove it" in build(project, "oci:latin", out="no", expect=1)


def test_a_dockerfile_on_its_own_base(project, tools, engine):
    images.write_layout(project.root / "base", engine | {f"{SITE}/vllm/theirs.py": "A = 1\n"})
    (project.root / "Dockerfile").write_text(
        f"FROM base\nRUN sed -i s/1/2/ /{SITE}/vllm/theirs.py && rm /{SITE}/vllm/vendored.py\n"
    )
    project.run("pin", "toy", "oci:base")
    project.run("import", "toy", "Dockerfile")
    build(project, "toy")
    package = tools.unpack(project.root / "image", project.root / "root") / SITE / "vllm"
    assert (package / "theirs.py").read_text() == "A = 2\n"
    assert not (package / "vendored.py").exists()


def test_an_image_that_cannot_be_patched_is_refused(project, engine):
    sglang = images.as_installed(
        toy.write_wheel(project.root, {"sglang/__init__.py": ""}, "sglang")
    )
    older = {name.replace("3.12", "3.10"): data for name, data in engine.items()}
    cases = [
        ([images.system()], {}, "has no vllm or sglang installed"),
        ([engine, {"usr/local/.wh..wh..opq": ""}], {}, "has no vllm or sglang installed"),
        ([engine, sglang], {}, "has sglang 9.0 and vllm 9.0. Name the one to patch"),
        ([engine, older], {}, "has vllm 9.0 and vllm 9.0"),
        ([older], {}, "Give --python 3.10"),
        ([engine], {"architecture": "arm64"}, "Give --cpu aarch64"),
        ([engine, {"a/../../b": ""}], {}, "the path 'a/../../b', which leaves the root"),
        ([engine, {"a/b": Link("../../c")}], {}, "a link from 'a/b' to '../../c', which leaves"),
        ([engine, {"a": Link("../c", tarfile.LNKTYPE)}], {}, "which leaves the root"),
        ([engine], {"pack": lambda tar: gzip.compress(tar)[:-200]}, "is damaged: layer"),
        (
            [engine],
            {"pack": lambda tar: gzip.compress(tar.replace(b"Toy", b"Tin"))},
            "is not the one",
        ),
    ]
    for number, (layers, options, words) in enumerate(cases):
        base = images.write_layout(project.root / f"base{number}", *layers, **options)
        assert words in build(project, f"oci:{base}", expect=1)
    base = images.write_layout(project.root / "rotten", engine | {"rotten": ""})
    max((base / "blobs/sha256").iterdir(), key=lambda p: p.stat().st_size).write_bytes(b"rot")
    assert "is damaged: its blob" in build(project, "oci:rotten", expect=1)
    (base / "index.json").write_text("[")
    assert "is damaged" in build(project, "oci:rotten", expect=1)
    (project.root / "text.tar").write_text("text")
    assert "no image's archive" in build(project, "oci:text.tar", expect=1)
    assert "Check the path" in build(project, "oci:./none", expect=1)
    assert "secret" not in build(project, "oci:me:secret@127.0.0.1/none", expect=2)
    build(project, "oci:base2#vllm")
    build(project, "oci:base4", "--python", "3.10")
