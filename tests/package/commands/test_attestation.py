"""The SBOM and the provenance of bundles, wheelhouses and images."""

import hashlib
import json
import re
import shutil

import pytest
from support import toy
from support.attestation import PROVENANCE, SBOM, require_valid
from support.fork import Fork
from support.runfiles import install

from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.target import Target
from enginekiln.steps.attestation import documents
from enginekiln.steps.wheelhouse import write_wheelhouse
from enginekiln.wheels.wheel import write_new_wheel

# In git's own form, and not in the order of their names.
PATCHES = {
    name: "diff --git a/vllm/engine.py b/vllm/engine.py\n" + toy.engine_diff(old, "return 77\n")
    for name, old in {"slow start": "return 1\n", "crash": "return 7\n"}.items()
}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def bundle(project, *words, out="out", expect=0):
    return project.run("bundle", *words, "--arch", "sm120", "-o", out, expect=expect)


def texts(folder):
    return {name: (folder / name).read_text() for name in (SBOM, PROVENANCE)}


def named(bill, name):
    (component,) = (part for part in bill["components"] if part["name"] == name)
    return component


def hash_of(component):
    (digest,) = component["hashes"]
    assert digest["alg"] == "SHA-256"
    return digest["content"]


def digests(resources):
    return {resource["name"]: resource["digest"]["sha256"] for resource in resources}


def inputs(statement):
    return statement["predicate"]["buildDefinition"]["resolvedDependencies"]


def written(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return require_valid(folder)


def patched_lane(project):
    needs = ["Needed_One>=1", "windows; os_name == 'nt'"]
    toy.publish(project.index, requires=needs)
    toy.write_wheel(project.index, {}, "needed_one", "1.0+cu130", ["windows"])
    toy.write_wheel(project.index, {}, "windows", "2")
    return toy.Lane(project, **PATCHES)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """For the tests that change nothing in it."""
    project = toy.Project(tmp_path_factory.mktemp("built"))
    patched_lane(project)
    bundle(project, "toy")
    return project


def test_the_sbom_has_each_wheel_of_the_bundle(built):
    bill, _ = require_valid(built.root / "out")
    assert named(bill, "vllm")["version"] == next(built.root.glob("out/vllm-*")).name.split("-")[1]
    purls = [f"pkg:pypi/{purl}" for purl in ("needed-one@1.0", "vllm@9.0", "windows@2")]
    assert [(part["purl"], hash_of(part)) for part in bill["components"]] == list(
        zip(purls, map(sha256, sorted(built.root.glob("out/*.whl"))), strict=True)
    )
    assert bill["dependencies"] == [
        {"ref": "bundle", "dependsOn": purls},
        {"ref": purls[1], "dependsOn": purls[:1]},
    ]
    assert bill["compositions"] == [{"aggregate": "incomplete", "dependencies": [purls[1]]}]


def test_a_pedigree_has_upstreams_files_and_each_patch_in_order(built):
    bill, _ = require_valid(built.root / "out")
    engine = named(bill, "vllm")
    wheel, sdist = engine["pedigree"]["ancestors"]
    assert (wheel["purl"], hash_of(wheel)) == ("pkg:pypi/vllm@9.0", sha256(built.upstream))
    assert hash_of(sdist) == sha256(built.index / sdist["name"])
    urls = [patch["diff"]["url"] for patch in engine["pedigree"]["patches"]]
    assert urls == ["slow%20start.patch", "crash.patch"]
    notes = {note["name"]: note["value"] for note in engine["properties"]}
    assert notes["enginekiln:patch:crash.patch"] == sha256(built.patches / "crash.patch")
    assert "pedigree" not in named(bill, "windows")


def test_the_provenance_has_what_was_built_and_every_input(built):
    _, statement = require_valid(out := built.root / "out")
    made = [*out.glob("vllm-*"), out / "requirements.txt"]
    assert digests(statement["subject"]) == {path.name: sha256(path) for path in made}
    used = [*built.index.iterdir(), *built.patches.glob("*.patch")]
    assert digests(inputs(statement)) == {path.name: sha256(path) for path in used}
    definition, run = statement["predicate"].values()
    asked = {"name": "vllm 9.0", "cpu": "x86_64", "python": "3.12", "arch": "sm120"}
    assert definition["externalParameters"] == asked
    assert digests(run["byproducts"]) == {SBOM: sha256(out / SBOM)}


def test_a_wheelhouse_describes_the_same_packages_as_its_bundle(built, tmp_path):
    lane, house = Lane.read(built.root / "third_party/lanes/toy.json"), tmp_path / "wheelhouse"
    write_wheelhouse(lane=lane, wheels=list(built.root.glob("out/vllm-*")), out=house)
    bill, statement = require_valid(house)
    assert bill["components"] == require_valid(built.root / "out")[0]["components"]
    assert statement["predicate"]["buildDefinition"]["buildType"] == "urn:enginekiln:wheelhouse:v1"
    assert digests(statement["subject"])["requirements.txt"] == sha256(house / "requirements.txt")


def test_another_folder_gives_the_same_bytes_and_an_edit_new_ones(built, project):
    shutil.rmtree(project.index)
    for folder in ("index", "patches", "third_party"):
        shutil.copytree(built.root / folder, project.root / folder, dirs_exist_ok=True)
    bundle(project, "toy")
    out = project.root / "out"
    assert texts(out) == texts(built.root / "out")
    serial = require_valid(out)[0]["serialNumber"]
    bundle(project, "toy", "--without", "crash.patch")
    assert require_valid(out)[0]["serialNumber"] != serial
    assert not [text for text in texts(out).values() if "crash" in text]


def _url(project, server):
    return [f"{server.with_login}/{toy.publish(server.folder).name}"]


def _index(project, server):
    toy.publish(server.folder, requires=["private"])
    toy.write_wheel(server.folder, {}, "private", "1")
    return ["vllm==9.0", "--index", f"{server.with_login}/simple"]


def _path(project, server):
    plugin = toy.write_wheel(project.root, {}, "plugin", "1")
    return [toy.publish(project.root), "--with", plugin]


def _commit(project, server):
    toy.write_wheel(project.index, {}, "torch", "2")
    return [f"{Fork(project).publish(server)}@main", "--binaries", "vllm==9.0"]


def _folder(project, server):
    toy.write_wheel(project.index, {}, "torch", "2")
    return [Fork(project).folder, "--binaries", "vllm==9.0"]


def _install(project, server):
    install(project.upstream, project.root / "env/lib/python3.12/site-packages")
    return [f"env:{project.root / 'env'}"]


@pytest.mark.parametrize("origin", [_url, _index, _path, _commit, _folder, _install])
def test_no_origin_leaves_its_address_or_path(project, server, origin):
    project.run("pin", "toy", *origin(project, server))
    lock = project.lock()
    assert "location" in json.dumps(lock)
    bundle(project, "toy")
    _, statement = require_valid(project.root / "out")
    pins = [lock["wheel"], *filter(None, [lock.get("source")]), *lock["runtime"]]
    assert {pin["sha256"] for pin in pins} <= {x["digest"]["sha256"] for x in inputs(statement)}
    text = "".join(texts(project.root / "out").values())
    assert set(re.findall(r'"(?!pkg:pypi/[^/"]*")([^"\n]*/[^"\n]*)"', text)) == {
        "https://in-toto.io/Statement/v1",
        "https://slsa.dev/provenance/v1",
    }
    assert not re.search(rf"127\.0\.0\.1|s3cret|%2F|{project.root.name}", text)


@pytest.mark.parametrize("name", [SBOM, PROVENANCE])
@pytest.mark.parametrize("text", ["mine", "[]", '{"metadata": {"tools": []}, "predicate": {}}'])
def test_the_users_own_document_is_not_overwritten(built, tmp_path, name, text):
    shutil.copytree(built.root / "out", out := tmp_path / "out")
    (out / name).write_text(text)
    assert f"has a {name} of yours" in bundle(built, "toy", out=out, expect=1).stderr
    assert (out / name).read_text() == text


def test_a_build_that_ended_before_its_requirements_can_be_repeated(built, tmp_path):
    shutil.copytree(built.root / "out", out := tmp_path / "out")
    (out / "requirements.txt").unlink()
    bundle(built, "toy", out=out)
    # With that record gone, the runtime's wheels could be the user's, and a comment says so.
    before, after = (
        [line for line in (folder / "requirements.txt").read_text().split("\n") if line[:1] != "#"]
        for folder in (built.root / "out", out)
    )
    assert after == before
    assert {p.name for p in out.iterdir()} == {p.name for p in (built.root / "out").iterdir()}


def test_a_rewritten_runtime_wheel_names_its_pin_as_its_ancestor(project):
    toy.publish(project.index, requires=["part"])
    wheel = toy.write_wheel(project.index, {}, "part", "1", cpu="sbsa")
    wheel = wheel.rename(str(wheel).replace("sbsa", "x86_64"))
    bundle(project, "vllm==9.0")
    bill, statement = require_valid(project.root / "out")
    part = named(bill, "part")
    assert hash_of(part) == sha256(project.root / "out" / wheel.name) != sha256(wheel)
    assert list(map(hash_of, part["pedigree"]["ancestors"])) == [sha256(wheel)]
    assert digests(inputs(statement))[wheel.name] == sha256(wheel)


@pytest.mark.parametrize(
    "base", ["me:s3cret@mirror.invalid:5000/team/Engine:v1@sha256:0a", "/images/engine/"]
)
def test_an_image_has_its_base_and_its_conda_packages(built, tmp_path, base):
    pins = [
        Pin("pip", "25.1", "pip-25.1-pyh8b19718_0.conda", "1" * 64, "noarch"),
        Pin("pip", "25.1", "pip-25.1-py3-none-any.whl", "2" * 64),
        Pin("vllm", "1!2", "vllm-1!2-py3.12_0.tar.bz2", "3" * 64, "linux-64"),
    ]
    wheels = list(built.root.glob("out/vllm-*"))
    given = "vllm 9.0", {"image": "4" * 64}, Target()
    files = documents(*given, pins, wheels, "image", (base, "5" * 64))
    assert files == documents(*given, pins[::-1], wheels, "image", (base, "5" * 64))
    bill, statement = written(tmp_path, files)
    *others, engine = bill["components"]
    assert hash_of(engine) == sha256(wheels[0])
    channel = "channel=conda-forge"
    expected = {
        f"pkg:oci/engine@sha256:{'5' * 64}": "5" * 64,
        f"pkg:conda/pip@25.1?build=pyh8b19718_0&{channel}&subdir=noarch&type=conda": "1" * 64,
        f"pkg:conda/vllm@1%212?build=py3.12_0&{channel}&subdir=linux-64&type=tar.bz2": "3" * 64,
        "pkg:pypi/pip@25.1": "2" * 64,
    }
    assert {part["purl"]: hash_of(part) for part in others} == expected
    assert expected.items() <= {(x.get("uri"), x["digest"]["sha256"]) for x in inputs(statement)}
    assert {"aggregate": "unknown", "assemblies": [others[0]["purl"]]} in bill["compositions"]
    assert not re.search(rb"s3cret|mirror|team|images", b"".join(files.values()))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("License-Expression: MIT OR 0BSD", ["MIT OR 0BSD"]),
        ("Classifier: Typing :: Typed\nClassifier: License :: Public Domain", ["Public Domain"]),
        ("License: Copyright 2020", []),
        ("License: apache-2.0", ["Apache-2.0"]),
        (
            "Classifier: License :: OSI Approved\nLicense: NVIDIA Proprietary",
            ["NVIDIA Proprietary"],
        ),
    ],
)
def test_a_built_wheel_has_the_licence_that_it_declares(tmp_path, header, expected):
    wheel = tmp_path / "own-1-py3-none-any.whl"
    write_new_wheel(wheel, {}, f"Name: own\nVersion: 1\n{header}\n")
    files = documents("own", {"x": "0" * 64}, Target(), [], [wheel], "image")
    licenses = named(written(tmp_path, files)[0], "own").get("licenses", [])
    assert [x.get("expression") or x["license"]["name"] for x in licenses] == expected


def test_a_wheel_whose_hash_is_known_is_not_hashed_again(built, tmp_path):
    (wheel,) = built.root.glob("out/vllm-*")
    known, rest = {wheel.name: "7" * 64}, (Target(), [], [wheel], "image")
    for files in (
        documents("a", known, *rest),
        documents("a", {"x": "0" * 64}, *rest, hashes=known),
    ):
        assert hash_of(named(written(tmp_path, files)[0], "vllm")) == "7" * 64


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        (SBOM, '"unofficial"', '"mine"', "'mine' is not one of"),
        (SBOM, '"ancestors"', '"parents"', "'parents' was unexpected"),
        (SBOM, "urn:uuid:", "urn:", "does not match"),
        (SBOM, "%20", " ", "is not a 'iri-reference'"),
        (SBOM, '"ref": "bundle"', '"ref": "other"', "names no component"),
        (SBOM, "needed-one@", "Needed_One@", "is not canonical"),
        (PROVENANCE, "Statement/v1", "Statement/v0.1", "Wrong statement type"),
        (PROVENANCE, '"subject"', '"subjects"', 'no field named "subjects"'),
        (PROVENANCE, '"resolvedDependencies"', '"materials"', 'no field named "materials"'),
        (PROVENANCE, "urn:enginekiln:builder", "", "is no URI"),
        (PROVENANCE, '"sha256": "', '"sha256": "0', "has no hash"),
    ],
)
def test_the_validators_refuse_a_faulty_document(built, tmp_path, name, old, new, complaint):
    files = texts(built.root / "out")
    files[name] = files[name].replace(old, new)
    with pytest.raises(AssertionError, match=complaint):
        written(tmp_path, {name: text.encode() for name, text in files.items()})
