"""Tests the ways to find a faulty patch: `--without`, `diff` and `bisect`."""

import json
import sys

import pytest
from support import toy

from enginekiln.workspace.bisecting import search

PATCHES = {
    f"p{n}": f"Patch {n}\n\n" + toy.engine_diff(f"return {n}\n", f"return -{n}\n") for n in (3, 7)
}


def difference(project, a, b):
    found = json.loads(project.run("diff", a, b, "--json").stdout)
    kinds = ("patches", "files", "packages", "gpu_code")
    return {
        kind: {c["name"]: (c["a"], c["b"]) for c in found[kind]} for kind in kinds if found[kind]
    }


def test_without_gives_the_wheel_of_the_shorter_series(project):
    lane = toy.Lane(project, **PATCHES)
    shorter = project.wheel("toy", "--without", "p3").read_bytes()
    assert "There are: p3.patch p7.patch" in project.refusal("toy", "--without", "p4", expect=2)
    (lane.patches / "series").write_text("# p3.patch\np7.patch\n")
    assert project.wheel("toy").read_bytes() == shorter


def test_diff_of_wheels_lanes_and_installs(project):
    toy.publish(project.index, requires=["needed"])
    toy.write_wheel(project.index, {}, "needed", "1")
    toy.Lane(project, **PATCHES)
    whole, other = project.wheel("toy"), project.wheel("toy", "--without", "p7.patch", arch="sm90")
    found = difference(project, whole, other)
    assert found.pop("gpu_code") == {
        "vllm/_C.abi3.so sm_120": (1, None),
        "vllm/_C.abi3.so sm_90a": (None, 2),
    }
    assert {kind: list(names) for kind, names in found.items()} == {
        "patches": ["p7.patch"],
        "files": ["vllm/engine.py"],
    }
    python = project.install()
    assert difference(project, whole, f"env:{python}") == {}
    assert list(difference(project, "toy", "env:env")) == ["gpu_code"]
    next(project.root.glob("env/**/vllm/vendored.py")).write_text("EDITED = 1\n")
    toy.write_wheel(project.index, {}, "needed", "2")
    project.run("pin", "toy", "vllm==9.0")
    said = project.run("diff", "env:env", "toy").stdout
    assert "Patches: the same\nFiles:\n  ~ vllm/vendored.py\nPackages:\n  ~ needed: 1 -> 2" in said


@pytest.mark.parametrize("first_bad", range(32))
def test_bisecting_30_patches_takes_five_runs_whatever_is_at_fault(first_bad):
    names = [f"p{n}" for n in range(1, 31)]
    outcome = search(names, lambda count: count >= first_bad)
    assert outcome.patch == (f"p{first_bad}" if 0 < first_bad <= 30 else None)
    assert outcome.runs <= 5
    assert {0: "with no patch too", 31: "passes with every"}.get(first_bad, "first bad") in str(
        outcome
    )


def test_skipped_tries_widen_the_answer():
    outcome = search("abcdef", lambda count: None if count in (2, 3) else count >= 3)
    assert (outcome.patch, outcome.suspects) == (None, ["b", "c", "d"])


def test_bisect_runs_the_command_on_patches_that_depend_on_each_other(project):
    def counter(n):
        return f"COUNT = {n}\n" if n else None

    chain = {f"p{n}": toy.diff("vllm/count.py", counter(n - 1), counter(n)) for n in range(1, 31)}
    toy.Lane(project, **chain)
    code = (
        "import os, sys, vllm.count as c; open('runs', 'a').write('.')\n"
        "assert sys.argv[1] == os.environ['ENGINEKILN_WHEEL']\n"
        "print('noise'); sys.exit(c.COUNT > 18)"
    )
    answer = project.run("bisect", "toy", "--json", "--", sys.executable, "-c", code, "{wheel}")
    assert json.loads(answer.stdout)["patch"] == "p19.patch"
    assert (project.root / "runs").read_text() == "....."
    assert "cannot run absent" in project.run("bisect", "toy", "--", "absent", expect=1).stderr
    assert "after `--`" in project.run("bisect", "toy", expect=2).stderr


def test_bisect_tests_the_trial_whatever_the_folders_are_named_or_hold(project):
    project.environment["ENGINEKILN_CACHE"] = str(project.root / "my:cache")
    project.environment["PYTHONPATH"] += f":{project.root}/own"
    project.write_series(**PATCHES)
    own = {"beside.py": "", "own/sitecustomize.py": "OWN = True"}
    for name, text in (toy.PACKAGE | own).items():
        (project.root / name).parent.mkdir(exist_ok=True)
        (project.root / name).write_text(text)
    code = "import beside, sitecustomize as s, vllm.engine as e; exit(e.step_7() != 7 * s.OWN)"
    words = ("bisect", "vllm==9.0", "--patches=patches", "--", sys.executable, "-c", code)
    assert project.run(*words).stdout == "p7.patch is the first bad patch.\n"
