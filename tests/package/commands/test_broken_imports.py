"""Tests that every command refuses a patch which fits, and leaves a module that cannot import."""

import json

from support import toy
from support.dockerfiles import FROM, SITE

NEEDS = toy.diff("vllm/model.py", None, "from vllm.workers import Base\n")
GIVES = toy.diff("vllm/workers.py", None, "class Base: ...\n")
LATER = toy.diff(
    "vllm/model.py", "from vllm.workers import Base\n", "from vllm.workers import Base\nX = 1\n"
)
CAUSE = "vllm/model.py:1 imports vllm.workers, which is not there"


def test_build_and_check_blame_the_patch_that_broke_the_import(project):
    project.write_series(first=toy.engine_diff("return 5", "return 55"), needs=NEEDS, later=LATER)
    error = project.build_error()
    assert "needs.patch fits, but" in error
    assert CAUSE in error
    checked = project.run("check", "vllm==9.0", "--patches=patches", "--json", expect=1).stdout
    statuses = [patch["status"] for patch in json.loads(checked)["patches"]]
    assert statuses == ["applies", "conflict", "applies"]


def test_a_later_patch_may_mend_an_earlier_one(project):
    project.write_series(needs=NEEDS, gives=GIVES)
    assert list(project.changed_files()) == ["vllm/model.py", "vllm/workers.py"]


def test_an_upgrade_waits_until_the_import_is_mended(project):
    toy.publish(project.index, changes={"vllm/workers.py": "class Base: ...\n"})
    lane = toy.Lane(project, needs=NEEDS)
    before = lane.files()
    toy.publish(project.index, "9.1", {"vllm/worker.py": "\n"})
    error = project.run("upgrade", "toy", "9.1", expect=1).stderr
    assert CAUSE in error
    assert "enginekiln export toy" in error
    assert lane.files() == before
    (lane.tree / "vllm/model.py").write_text("import vllm.worker\n")
    lane.git("commit", "--all", "--amend", "--no-edit")
    project.run("export", "toy")
    assert lane.built()["vllm/model.py"] == b"import vllm.worker\n"


def test_an_import_that_needs_the_next_one_must_be_forced(importer):
    assert CAUSE in importer.text("needs.diff", NEEDS, expect=1)
    assert "a build refuses" in importer.run("needs.diff", "--force")
    assert "warning" not in importer.text("gives.diff", GIVES)


def test_a_dockerfile_is_checked_after_its_last_step(importer, docker):
    text = f"{FROM}RUN echo 'from vllm.workers import Base' > {SITE}/vllm/model.py\n"
    assert "line 2 fits, but" in docker.refusal(text)
    docker.run(f"{text}RUN echo 'class Base: ...' > {SITE}/vllm/workers.py\n")
    assert list(importer.changes()) == ["vllm/model.py", "vllm/workers.py"]
