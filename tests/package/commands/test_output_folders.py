"""A command leaves the user's files in -o alone, and shares no file that can be written to."""

import json
import os
import shutil
import zipfile
from contextlib import suppress

import pytest
from support import toy

from enginekiln.base.errors import InputError
from enginekiln.base.sharing import link_or_copy
from enginekiln.lanes.target import Target
from enginekiln.steps.attestation import documents
from enginekiln.steps.image.layout import require_replaceable


def plugin(folder, text):
    folder.mkdir(exist_ok=True)
    return toy.write_wheel(folder, {"plugin.py": text}, "plugin", "1.0")


def bundle(project, folder="dist", expect=0):
    return project.run("bundle", "toy", "--arch", "sm120", "-o", folder, expect=expect).stderr


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_locked_wheel_of_the_users_is_neither_replaced_nor_removed(project):
    wheel = plugin(dist := project.root / "dist", "STEP = 1\n")
    project.run("pin", "toy", "vllm==9.0", "--with", wheel)
    for _ in range(2):
        bundle(project)
    locked = wheel.read_bytes()
    plugin(dist, "STEP = 2\n")
    before = contents(dist)
    assert f"dist/{wheel.name} is not as enginekiln wrote it" in bundle(project, expect=1)
    assert contents(dist) == before
    wheel.write_bytes(locked)
    project.run("pin", "toy", "toy", "--reset", "plugin")
    bundle(project)
    assert wheel.read_bytes() == locked


def test_a_wheel_that_the_user_swapped_into_a_bundle_stays(project):
    project.run("pin", "toy", "vllm==9.0", "--with", plugin(project.root, "STEP = 1\n"))
    bundle(project)
    wheel = plugin(project.root, "STEP = 2\n")
    swapped = wheel.replace(project.root / "dist" / wheel.name)
    assert swapped.name in bundle(project, expect=1)
    project.run("pin", "toy", "toy", "--reset", "plugin")
    bundle(project)
    assert toy.members(swapped)["plugin.py"] == b"STEP = 2\n"


def test_a_line_that_the_user_added_to_the_requirements_is_not_lost(project):
    project.run("pin", "toy", "vllm==9.0")
    bundle(project)
    with (project.root / "dist/requirements.txt").open("a") as file:
        file.write(f"mine==1 --hash=sha256:{'0' * 64}\n")
    before = contents(project.root / "dist")
    assert "was edited" in bundle(project, expect=1)
    assert contents(project.root / "dist") == before


def test_build_replaces_its_own_wheel_but_not_one_that_the_user_changed(project):
    wheel = project.wheel("vllm==9.0")
    assert project.wheel("vllm==9.0") == wheel
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("vllm/mine.py", "MINE = 1\n")
    said = project.run("build", "vllm==9.0", "--arch=sm120", "-oout", expect=1).stderr
    assert "is not as enginekiln wrote it" in said
    assert "vllm/mine.py" in toy.members(wheel)


def test_a_write_to_one_bundle_changes_neither_another_nor_the_cache(project):
    wheel = plugin(project.root, "STEP = 1\n")
    project.run("pin", "toy", "vllm==9.0", "--with", wheel)
    for folder in ("trial", "released"):
        bundle(project, folder)
    before = contents(project.root / "released")
    for path in project.root.glob("trial/*.whl"):
        with suppress(PermissionError):
            path.write_bytes(b"another build")
    assert contents(project.root / "released") == before
    assert b"another build" not in [p.read_bytes() for p in project.root.glob("cache/**/file")]


@pytest.mark.parametrize(("user", "is_linked"), [(1000, True), (0, False)])
def test_only_a_read_only_file_is_shared_and_never_with_root(
    tmp_path, monkeypatch, user, is_linked
):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    (source := tmp_path / "cached").write_text("content")
    os.link(source, earlier := tmp_path / "earlier")
    link_or_copy(source, target := tmp_path / "new", earlier)
    assert target.read_text() == "content"
    assert target.samefile(source) == is_linked == (not target.stat().st_mode & 0o222)


@pytest.mark.parametrize(
    "added", ["notes.txt", "blobs/notes.txt", f"blobs/sha256/{'4' * 64}", None]
)
def test_an_image_folder_with_a_file_or_an_image_of_the_users_is_refused(tmp_path, added):
    config, manifest, other = (digit * 64 for digit in "123")

    def write_index(digest):
        fields = {"config": {"digest": f"sha256:{config}"}, "layers": []}
        shutil.rmtree(tmp_path / "blobs", ignore_errors=True)
        (tmp_path / "blobs/sha256").mkdir(parents=True)
        (tmp_path / "blobs/sha256" / digest).write_text(json.dumps(fields))
        index = {"manifests": [{"digest": f"sha256:{digest}"}]}
        (tmp_path / "index.json").write_text(json.dumps(index))

    write_index(manifest)
    for name, data in documents("toy", {"toy": manifest}, Target(), [], [], "image").items():
        (tmp_path / name).write_bytes(data)
    require_replaceable(tmp_path)
    (tmp_path / added).write_text("mine") if added else write_index(other)
    with pytest.raises(InputError, match="holds more than an image"):
        require_replaceable(tmp_path)
