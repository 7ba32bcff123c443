import hashlib
import json

import pytest
from support import toy
from support.dated_index import dated_index

NVCC_PARTS = ("nvidia_cuda_nvcc", "nvidia_cuda_cccl", "nvidia_cuda_crt", "nvidia_nvvm")


def offer(project, name, *versions, requires=()):
    for version in versions:
        toy.write_wheel(project.index, {f"{name}.py": ""}, name, version, requires)


def pin(project):
    said = project.run("pin", "toy", "vllm==9.0").stderr
    lane = json.loads((project.root / "third_party/lanes/toy.json").read_text())
    return {pin["name"]: pin["version"] for pin in lane["runtime"]}, lane, said


def test_tested_versions_come_first_and_then_the_releases_date(project):
    tested = "tested==1.0\n    # via vllm\nlocal==1.0+cu130\nruled-out==1.0\nunrelated==5\n"
    needs = ["tested", "local", "ruled-out>1", "dated"]
    toy.publish(project.index, requires=needs, sdist_only={"requirements/test/cuda.txt": tested})
    for name in ("tested", "local", "ruled_out", "dated"):
        offer(project, name, "1.0", "2.0", "3.0")
    with dated_index(project, {"dated-3.0": "2026-02-01"}):
        versions, _, said = pin(project)
    assert versions == {"tested": "1.0", "local": "1.0", "ruled-out": "3.0", "dated": "2.0"}
    assert "note" not in said


def test_a_requirement_that_came_after_the_release_is_still_met(project):
    toy.publish(project.index, requires=["late"])
    offer(project, "late", "1.0")
    with dated_index(project, {"late-1.0": "2026-02-01"}):
        versions, _, said = pin(project)
    assert versions == {"late": "1.0"}
    assert "newer ones count" in said


def test_an_index_without_dates_is_reported(project):
    assert "no upload time" in pin(project)[2]


@pytest.fixture
def cuda(project):
    offer(project, "flashinfer_python", "1.0")
    offer(project, "nvidia_cuda_runtime", "13.0.96", "13.5.1")
    for name in NVCC_PARTS:
        offer(project, name, "13.0.88", "13.5.37")
    return ["flashinfer-python", "nvidia-cuda-runtime==13.0.96"]


def test_the_compiler_matches_the_cuda_runtime(project, cuda):
    toy.publish(project.index, requires=[*cuda, "nvidia-nvvm"])
    versions = pin(project)[0]
    assert {versions[name.replace("_", "-")] for name in NVCC_PARTS} == {"13.0.88"}


def test_cuda_packages_that_cannot_match_are_refused(project, cuda):
    offer(project, "kernels", "1.0", requires=["nvidia-cuda-nvcc>=13.5"])
    toy.publish(project.index, requires=[*cuda, "kernels"])
    said = " ".join(project.run("pin", "toy", "vllm==9.0", expect=1).stderr.split())
    assert "nvidia-cuda-nvcc>=13.5" in said
    assert "nvidia-cuda-runtime==13.0.96" in said
    assert not (project.root / "third_party").exists()


def test_an_sdist_only_pin_is_replaced_in_the_lock_and_in_the_wheel(project):
    toy.publish(project.index, requires=["Tile_Kit==1.6.0rc5; python_version > '3'"])
    (project.index / "tile_kit-1.6.0rc5.tar.gz").write_text("never opened")
    offer(project, "tile_kit", "1.5.0", "1.6.0rc7", "1.6.0")
    versions, lane, _ = pin(project)
    assert versions == {"tile-kit": "1.6.0rc7"}
    (replaced,) = lane["replaced"]
    assert (replaced["upstream_version"], "no wheel" in replaced["reason"]) == ("1.6.0rc5", True)
    built = project.run("build", "toy", "--arch", "sm120", "-o", "out").stdout.strip()
    metadata = next(v for k, v in toy.members(project.root / built).items() if "METADATA" in k)
    assert b"Requires-Dist: Tile_Kit==1.6.0rc7; python_version > '3'\n" in metadata


def test_a_package_with_no_wheel_at_all_is_refused(project):
    toy.publish(project.index, requires=["stub==1.0"])
    (project.index / "stub-1.0.tar.gz").write_text("never opened")
    assert "stub==1.0" in project.run("pin", "toy", "vllm==9.0", expect=1).stderr


def test_a_new_lock_keeps_and_obeys_what_the_user_chose(project):
    toy.publish(project.index, requires=["held"])
    offer(project, "held", "1.0", "2.0")
    chosen = {"modules": ["norm"], "constraints": {"held<2": "2.0 is slow"}}
    lane = pin(project)[1]
    (project.root / "third_party/lanes/toy.json").write_text(json.dumps(lane | chosen))
    versions, lane, _ = pin(project)
    assert versions == {"held": "1.0"}
    assert chosen.items() <= lane.items()
    bad = lane | {"constraints": {"--index-url=elsewhere": "an option"}}
    (project.root / "third_party/lanes/toy.json").write_text(json.dumps(bad))
    assert "bad constraint" in project.run("pin", "toy", "vllm==9.0", expect=1).stderr


def test_pips_constraints_bind_the_lock(project):
    toy.publish(project.index, requires=["held", "other"])
    offer(project, "held", "1.0", "2.0")
    offer(project, "other", "1.0", "2.0")
    (project.root / "my limits").mkdir()
    (project.root / "my limits/outer.txt").write_text("held<2  # slow\nunused==1\n-c inner.txt\n")
    (project.root / "my limits/inner.txt").write_text("other<2\n")
    project.environment["PIP_CONSTRAINT"] = (project.root / "my limits/outer.txt").as_uri()
    versions, _, said = pin(project)
    assert versions == {"held": "1.0", "other": "1.0"}
    assert "outer.txt" in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "limits.txt"), ("held>2", "held>2"), ("held @ {wheel}", "names held by its address")],
)
def test_a_constraint_of_pips_that_cannot_hold_is_named(project, text, cause):
    toy.publish(project.index, requires=["held"])
    wheel = toy.write_wheel(project.index, {"held.py": ""}, "held", "1.0")
    if text:
        (project.root / "limits.txt").write_text(text.format(wheel=wheel.as_uri()))
    (project.root / "pip.conf").write_text("[global]\nconstraint = limits.txt\n")
    project.environment["PIP_CONFIG_FILE"] = str(project.root / "pip.conf")
    said = project.run("pin", "toy", "vllm==9.0", expect=1).stderr
    assert cause in said.partition("error:")[2]
    assert not (project.root / "third_party").exists()


def test_a_lock_follows_pips_places_and_none_of_uvs_own_settings(project):
    toy.publish(project.index, requires=["listed", "linked"])
    offer(project, "listed", "1.0", "2.0")
    # The index has no page for it, and its link has no hash.
    wheel = toy.write_wheel(project.root, {"linked.py": ""}, "linked", "1.0")
    (project.index / "more").mkdir()
    wheel = wheel.rename(project.index / "more" / wheel.name)
    (project.root / "uv.py").write_text("raise SystemExit('the wrong uv')")
    with dated_index(project, {}):
        links = project.environment["PIP_INDEX_URL"].replace("simple", "more/")
        project.environment |= {"PIP_FIND_LINKS": links, "UV_RESOLUTION": "lowest"}
        versions, lane, _ = pin(project)
    assert versions == {"linked": "1.0", "listed": "2.0"}
    assert lane["runtime"][0]["sha256"] == hashlib.sha256(wheel.read_bytes()).hexdigest()


@pytest.mark.parametrize("need", ["private", "listed==3.0", "listed>2"])
def test_a_local_folder_that_locking_leaves_out_is_named(project, need):
    toy.publish(project.index, requires=[need])
    offer(project, "listed", "1.0")
    (folder := project.root / "wheels").mkdir()
    name = "private" if need == "private" else "listed"
    wheel = toy.write_wheel(folder, {f"{name}.py": ""}, name, "3.0")
    with dated_index(project, {}):
        project.environment["PIP_FIND_LINKS"] = str(folder)
        said = project.run("pin", "toy", "vllm==9.0", expect=1).stderr
        assert f"{folder} was not searched" in said
        project.run("pin", "toy", "vllm==9.0", "--with", wheel)
