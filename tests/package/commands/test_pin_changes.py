"""What a lock keeps when it is changed, and which files it may take."""

import hashlib
import json

import pytest
from support import toy
from support.dated_index import dated_index

from enginekiln.lanes.lane import Lane


def offer(project, name, *versions, requires=(), tags=None, files=None):
    for version in versions:
        wheel = toy.write_wheel(project.index, files or {}, name, version, requires)
        if tags:
            retag(wheel, tags)


def retag(wheel, tags):
    return wheel.rename(wheel.with_name("-".join([*wheel.name.split("-")[:2], f"{tags}.whl"])))


def versions(project, lane="toy"):
    return {pin["name"]: pin["version"] for pin in project.lock(lane)["runtime"]}


def test_an_edit_moves_only_what_it_must_and_lists_it(project):
    toy.publish(project.index, requires=["calm", "forced", "spare"])
    for name in ("calm", "forced", "spare"):
        offer(project, name, "1.0")
    project.run("pin", "toy", "vllm==9.0")
    calm = project.lock()["runtime"][0]
    offer(project, "calm", "1.0", tags="7-cp38-abi3-manylinux_2_17_x86_64")
    for name in ("calm", "forced", "spare"):
        offer(project, name, "2.0")
    offer(project, "extra", "1.0", requires=["forced>1"])
    done = project.run("pin", "toy", "toy", "--with", "extra", "--remove", "spare", "--json")
    assert [(c["name"], c["before"], c["after"]) for c in json.loads(done.stdout)["changes"]] == [
        ("extra", None, "1.0"),
        ("forced", "1.0", "2.0"),
        ("spare", "1.0", None),
    ]
    assert "moves forced from 1.0 to 2.0" in done.stderr
    assert project.lock()["runtime"][0] == calm
    project.run("pin", "copy", "toy")
    assert project.lock("copy") == project.lock()
    assert "moves calm from 1.0 to 2.0" in project.run("pin", "toy", "vllm==9.0").stderr


def test_a_locked_version_stays_though_it_is_newer_than_the_release_or_yanked(project):
    toy.publish(project.index, requires=["late"])
    offer(project, "late", "1.0", "2.0")
    offer(project, "extra", "1.0", "2.0")
    project.run("pin", "toy", "vllm==9.0")
    late = dict.fromkeys(["late-2.0", "extra-2.0"], "2026-02-01")
    with dated_index(project, late, yanked=["late-2.0"]):
        said = project.run("pin", "toy", "toy", "--with", "extra").stderr
    assert versions(project) == {"late": "2.0", "extra": "1.0"}
    assert "withdrawn from the index: it crashes" in said


def test_a_yanked_file_is_taken_only_for_an_exact_version_with_no_other_file(project):
    tested = {"requirements/test/cuda.txt": "tested==1.0\n"}
    toy.publish(project.index, requires=["tested", "rebuilt"], sdist_only=tested)
    offer(project, "tested", "1.0", "2.0")
    offer(project, "rebuilt", "1.0", tags="cp38-abi3-manylinux_2_17_x86_64")
    offer(project, "rebuilt", "1.0")
    offer(project, "exact", "1.0")
    yanked = ["tested-1.0", "rebuilt-1.0-cp38-abi3-manylinux_2_17", "exact-1.0"]
    with dated_index(project, {}, yanked=yanked):
        project.run("pin", "toy", "vllm==9.0", "--with", "exact==1.0")
    assert [pin["file"] for pin in project.lock()["runtime"]] == [
        f"{name}-cp38-abi3-manylinux_2_28_x86_64.whl"
        for name in ("exact-1.0", "rebuilt-1.0", "tested-2.0")
    ]


@pytest.mark.parametrize(("engine", "part"), [(35, 28), (28, 38)])
def test_wheels_for_a_newer_glibc_are_pinned_and_the_target_has_it(project, engine, part):
    retag(toy.publish(project.index, requires=["part"]), f"cp38-abi3-manylinux_2_{engine}_x86_64")
    offer(project, "part", "1.0", tags=f"cp38-abi3-manylinux_2_{part}_x86_64")
    glibc = f"2.{max(engine, part)}"
    assert f"need glibc {glibc}" in project.run("pin", "toy", "vllm==9.0").stderr
    assert Lane.read(project.root / "third_party/lanes/toy.json").target.glibc == glibc


def test_a_torch_without_cuda_is_neither_locked_nor_bundled(project):
    toy.publish(project.index, requires=["torch", "cuda-python"])
    offer(project, "cuda_python", "12.9")
    offer(project, "torch", "2.9", files={"torch/version.py": "cuda: Optional[str] = None\n"})
    said = project.run("pin", "toy", "vllm==9.0", expect=1).stderr
    assert all(words in said for words in ("torch-2.9", "no CUDA", "--index", "/whl/cu128"))
    # As an earlier release would have locked it.
    without_cuda = next(project.index.glob("torch-*"))
    project.run("pin", "toy", "vllm==9.0", "--remove", "torch")
    lock = project.lock() | {"packages": {}}
    digest = hashlib.sha256(without_cuda.read_bytes()).hexdigest()
    lock["runtime"] += [
        {"name": "torch", "version": "2.9", "file": without_cuda.name, "sha256": digest}
    ]
    (project.root / "third_party/lanes/toy.json").write_text(json.dumps(lock))
    assert "no CUDA" in project.run("bundle", "toy", "--arch=sm90", "-oout", expect=1).stderr


def test_a_python_that_cannot_import_a_built_wheel_is_refused(project):
    retag(toy.publish(project.index), "cp38-abi3-manylinux_2_28_x86_64")
    for words in (["pin", "old"], ["build", "--arch=sm120"]):
        said = project.run(*words, "vllm==9.0", "--python=3.9", expect=1).stderr
        assert "--python 3.10 or later" in said
    assert not list(project.root.glob("**/old.json"))


def test_a_lane_keeps_its_python_until_another_is_asked_for(project):
    for python in ("cp312", "cp313"):
        retag(toy.publish(project.index), f"{python}-{python}-manylinux_2_28_x86_64")
    project.run("pin", "toy", "vllm==9.0")
    for words in (["toy", "--python=3.13"], ["toy"], ["vllm==9.0"]):
        project.run("pin", "toy", *words)
        assert (project.lock()["python"], "cp313" in project.lock()["wheel"]["file"]) == (
            "3.13",
            True,
        )
