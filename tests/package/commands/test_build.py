import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from support import fatbins, toy
from support.runfiles import install, validate_record
from support.toy import ENGINE, diff, engine_diff

EDIT = engine_diff("return 3\n", "return 33\n")


def test_patches_apply_in_series_order_and_the_wheel_runs(project, tmp_path):
    edited = ENGINE.replace("return 3\n", "return 33\n")
    project.write_series(
        z_first=EDIT + diff("tests/test_engine.py", "TEST = 1\n", "TEST = 2\n"),
        a_second=engine_diff("return 33", "return 333", edited)
        + diff("vllm/new.py", None, "NEW = 5\n")
        + diff("vllm/vendored.py", "VENDORED = 1\n", None),
    )
    wheel = project.build()
    validate_record(wheel)
    code = "import vllm.engine, vllm.new; print(vllm.engine.step_3(), vllm.new.NEW, vllm.__doc__)"
    site = install(wheel, tmp_path / "site")
    environment = {"PYTHONPATH": site, "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"333 5 Toy.\n"
    assert not {"vllm/vendored.py", "tests/test_engine.py"} & toy.members(wheel).keys()


def test_name_metadata_and_manifest_agree(project):
    project.write_series(edit="Triple it\n\nWhy: a test.\n\n" + EDIT)
    wheel = project.build(arch="12.0")
    _, version, *tag = wheel.stem.split("-")
    files = toy.members(wheel)
    info = f"vllm-{version}.dist-info"
    assert version.startswith("9.0+sm120.p")
    assert files[f"{info}/METADATA"].endswith(f"Version: {version}\n\nVersion: text\n".encode())
    assert files[f"{info}/WHEEL"].split(b"Tag: ")[1:] == ["-".join(tag).encode() + b"\n\n"]
    manifest = json.loads(files[f"{info}/enginekiln.json"])
    assert manifest["format"] == 1
    assert {item["file"]: item["sha256"] for item in manifest["upstream"]} == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in project.index.iterdir()
    }
    assert [(p["name"], p["subject"]) for p in manifest["patches"]] == [("edit.patch", "Triple it")]
    assert {
        "path": "vllm/engine.py",
        "origin": "patched",
        "sha256": hashlib.sha256(files["vllm/engine.py"]).hexdigest(),
        "upstream_sha256": hashlib.sha256(ENGINE.encode()).hexdigest(),
    } in manifest["changed_files"]


def test_the_version_follows_the_patches(project):
    project.write_series(edit=EDIT)
    first = project.build()
    project.write_series(edit=engine_diff("return 3\n", "return 34\n"))
    assert project.build().name != first.name


def test_a_patch_to_the_package_init_keeps_the_gpu_check(project):
    init = toy.PACKAGE["vllm/__init__.py"]
    project.write_series(edit=diff("vllm/__init__.py", init, init.replace('"toy"', '"ours"')))
    lines = toy.members(project.build())["vllm/__init__.py"].decode().splitlines()
    assert lines[2:] == ["from . import _enginekiln_guard", "", 'NAME = "ours"']


def test_a_wheel_without_an_sdist_takes_repository_paths(project):
    toy.write_wheel(project.index, {"sglang/__init__.py": "", "sglang/x.py": "X = 1\n"}, "sglang")
    project.write_series(
        pull=diff("python/sglang/x.py", "X = 1\n", "X = 2\n") + diff("test/t.py", "a\n", "b\n")
    )
    assert toy.members(project.build("sglang==9.0"))["sglang/x.py"] == b"X = 2\n"


SAVED_AS = {
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "utf16": lambda data: data.decode().encode("utf-16"),
    "blank_lines": lambda data: b"\n\n" + data.replace(b"\n@@", b"\n\n@@") + b"\n\n",
    "no_final_newline": lambda data: data.removesuffix(b"\n"),
    "stripped": lambda data: data.replace(b" \n", b"\n").rstrip(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_files_were_saved_changes_no_byte(project, save):
    project.write_series(edit="A subject\n\n" + EDIT, late=engine_diff("step_9", "ninth"))
    clean = project.build()
    expected = clean.name, clean.read_bytes()
    shutil.rmtree(clean.parent)
    for path in project.patches.iterdir():
        path.write_bytes(save(path.read_bytes()))
    wheel = project.build()
    assert (wheel.name, wheel.read_bytes()) == expected


BAD_PATCHES = {
    "drift": (EDIT.replace("step_4", "step_four"), "vllm/engine.py", "hunk 1 does not match"),
    "missing": (EDIT.replace("engine.py", "gone.py"), "vllm/gone.py", "no such file"),
    "exists": (diff("vllm/engine.py", None, "X = 1\n"), "vllm/engine.py", "exists already"),
    "reversed": (
        diff("vllm/engine.py", ENGINE.replace("n 3", "n 33"), ENGINE),
        "vllm/engine.py",
        "reversed",
    ),
    "empty": ("", "", "is empty"),
    "script": ("#!/bin/sh\nsed -i s/a/b/ x\n", "", "enginekiln import"),
    "syntax": (engine_diff("return 3\n", "return (3\n"), "vllm/engine.py", "invalid as Python"),
    "parent": (diff("../evil.py", None, "X = 1\n"), "../evil.py", "leaves the source tree"),
    "absolute": (
        "--- /dev/null\n+++ /evil.py\n@@ -0,0 +1 @@\n+X\n",
        "/evil.py",
        "leaves the source",
    ),
    "cut_off": (EDIT[: EDIT.index("+    return")], "vllm/engine.py", "cut off"),
    "surplus": (EDIT + "+UNCOUNTED = 1\n", "vllm/engine.py", "counts"),
    "native": (
        diff("csrc/kernel.cu", "// a kernel\n", "// b\n"),
        "csrc/kernel.cu",
        "cannot compile",
    ),
    "rust": (diff("rust/a.rs", None, "// a\n"), "rust/a.rs", "cannot compile"),
    "packaging": (diff("setup.py", "SETUP = 1\n", "SETUP = 2\n"), "setup.py", "packaging"),
    "unshipped": (diff("tests/test_engine.py", "TEST = 1\n", "T = 2\n"), "tests/test", "no wheel"),
    "prefix": (diff("models/new.py", None, "X = 1\n"), "models/new.py", "not part of the package"),
    "half": (EDIT + diff("vllm/vendored.py", "NO = 1\n", "NO = 2\n"), "vllm/vendored.py", "hunk 1"),
}


@pytest.mark.parametrize(("text", "file", "cause"), BAD_PATCHES.values(), ids=BAD_PATCHES)
def test_a_bad_patch_is_named_with_its_file_and_cause(project, text, file, cause):
    project.write_series(bad=text)
    message = project.build_error()
    assert "patches/bad.patch" in message
    assert file in message
    assert cause in message


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ("", "patches/edit.patch is not in patches/series"),
        ("edit.patch\nlost.patch\n", "series:2: there is no file lost.patch"),
        ("edit.patch\nedit.patch\n", "series:2: edit.patch is listed twice"),
        ("../edit.patch\n", "leaves the folder"),
        ("# format: 2\nedit.patch\n", "Upgrade enginekiln"),
    ],
)
def test_a_bad_series_is_refused(project, series, expected):
    project.write_series(edit=EDIT)
    (project.patches / "series").write_text(series)
    assert expected in project.build_error()


def test_without_a_series_patches_apply_in_name_order(project):
    (project.patches / "1.diff").write_text(EDIT)
    edited = ENGINE.replace("return 3\n", "return 33\n")
    (project.patches / "2.patch").write_text(engine_diff("return 33", "return -1", edited))
    assert b"return -1" in toy.members(project.build())["vllm/engine.py"]


@pytest.mark.parametrize(
    ("spec", "arch", "code", "expected"),
    [
        ("vlm", "sm120", 2, "unknown lane or recipe 'vlm'. Choose one of: sglang vllm"),
        ("vllm==9.0", "sm12", 2, "unknown architecture 'sm12'"),
        ("vllm==9.0", "sm75", 1, "has no GPU code for sm75"),
        ("vllm>=9", "sm120", 2, "not one exact release"),
        ("vllm==8.0", "sm120", 1, "The newest releases are: 9.0"),
        ("vlm==9.0", "sm120", 1, "no configured index has a wheel of vlm 9.0"),
    ],
)
def test_unknown_names_list_the_known_ones(project, spec, arch, code, expected):
    project.write_series(edit=EDIT)
    assert expected in project.build_error(spec, arch, expect=code)


@pytest.mark.parametrize("suffix", [".whl", ".gz"])
def test_a_cut_off_release_is_refused(project, suffix):
    project.write_series(edit=EDIT)
    (path,) = project.index.glob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:-150])
    assert f"{path.name} is damaged" in project.build_error()


def test_inspect_reads_built_and_upstream_wheels(project):
    project.write_series(edit=EDIT)
    wheel = project.build()
    assert fatbins.targets_in(toy.members(wheel)["vllm/_C.abi3.so"]) == ["sm_120", "compute_80"]
    built = json.loads(project.run("inspect", wheel, "--json").stdout)
    assert [patch["name"] for patch in built["patches"]] == ["edit.patch"]
    assert built["libraries"][0]["served"] == {"native": 1, "ptx": 1, "none": 1}
    stock = project.run("inspect", project.upstream, "--arch", "sm_90").stdout
    assert "2 native, 1 through PTX, 0 without" in stock
    assert "not a zip file" in project.run("inspect", "patches/series", expect=1).stderr


@pytest.mark.parametrize(
    ("arch", "kept"),
    [("sm75", "sm_75"), ("sm87", "compute_80"), ("10.3", "sm_100f"), ("sm_130", "sm_130")],
)
def test_any_gpu_that_the_base_has_code_for_is_built(project, arch, kept):
    code = fatbins.library(["sm_75", "sm_80", "compute_80", "sm_100a", "sm_100f", "sm_130"])
    base = toy.write_wheel(project.root, toy.PACKAGE | {"vllm/_C.abi3.so": code})
    wheel = project.wheel(base, "--cpu=x86_64", arch=arch)
    assert fatbins.targets_in(toy.members(wheel)["vllm/_C.abi3.so"]) == [kept]
