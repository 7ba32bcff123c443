"""A recipe is a SPEC wherever a lane is, and a wrong one is refused with its line."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy

from enginekiln.base.errors import InputError
from enginekiln.lanes.recipe import Recipe, recipe_files


@pytest.fixture
def lane(project):
    (project.root / "recipes").mkdir()
    patches = {"five": toy.engine_diff("return 5", "return 55")}
    return toy.Lane(project, **patches, nine=toy.engine_diff("return 9", "return 99"))


def write(project, text, name="chat"):
    (project.root / f"recipes/{name}.yaml").write_text(text)


def test_a_recipe_builds_its_lane_without_some_patches(project, lane):
    write(project, "lane: toy\n", "plain")
    assert project.wheel("plain").read_bytes() == project.wheel("toy").read_bytes()
    write(project, "lane: toy\nwithout: [five.patch]\n")
    engine = lane.built("chat")["vllm/engine.py"].decode()
    assert engine == toy.ENGINE.replace("return 9", "return 99")
    assert "five" not in project.run("check", "chat").stdout
    python = project.install("chat")
    assert "patch set" not in project.run("doctor", "--python", python, "--lane", "chat").stdout
    assert "patch set" in project.run("doctor", "--python", python, "--lane=toy", expect=1).stdout
    # Its work tree is the lane's, with every patch.
    project.run("edit", "chat")
    assert "return 55" in (lane.tree / "vllm/engine.py").read_text()
    assert "Name the recipe's lane" in project.run("pin", "chat", "toy", expect=2).stderr


def test_an_unknown_patch_or_a_lanes_name_is_refused(project, lane):
    write(project, "lane: toy\nwithout:\n  - five\n  - six\n")
    said = project.refusal("chat")
    assert "chat.yaml:4: there is no patch six to leave out. There are: five.patch nine" in said
    write(project, "lane: toy\n", "toy")
    assert "has the name of the lane toy" in project.refusal("toy")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lane: vllm\nmodle: x\n", ":2: unknown key 'modle'. Choose among: lane model args env"),
        ("model: x\nlane: vlm\n", ":2: unknown lane 'vlm'. Choose one of: sglang vllm"),
        ("model: x\n", ":1: a recipe needs the key 'lane'"),
        ("lane: vllm\nlane: sglang\n", ":2: 'lane' is given twice"),
        ("lane: vllm\nargs: --enforce-eager\n", ":2: 'args' takes a list"),
        ("lane: vllm\nargs: [--port 1]\n", ":2: '--port 1' is one argument"),
        ('lane: vllm\nargs:\n- -c\n- {"a": 1}\n', ":4: 'args' takes text here. Put this value in"),
        ("lane: vllm\nenv: [A=1]\n", ":2: 'env' takes names with values"),
        ("lane: vllm\nenv: {A=1}\n", "'A=1' cannot name a variable"),
        ("lane: vllm\nenv:\n  HF_TOKEN: made-up\n", ":3: HF_TOKEN is a secret"),
        ("lane: vllm\nenv: {PROXY: 'http://me:made-up@host'}\n", ":2: PROXY is a secret"),
        ("lane: vllm\nargs: [--api-key, made-up]\n", ":2: --api-key is a secret"),
        ("lane: vllm\nargs: [--api-key=1234]\n", ":2: --api-key is a secret"),
        ("lane: vllm\n\tmodel: x\n", ":2: this is not YAML"),
        ("- lane\n", ":1: the file takes names with values"),
        ("# Nothing.\n", "is empty"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, expected):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError) as refusal:
        Recipe.read(path)
    assert expected in str(refusal.value)
    assert "made-up" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_stay_as_they_were_written(tmp_path, encoding):
    text = "lane: vllm\nargs: [--max-tokens, 010, 0.90, off, null]\nenv: {A: , B: 1e3}\nwithout:\n"
    (path := tmp_path / "a.yaml").write_text(text, encoding, newline="\r\n")
    recipe = Recipe.read(path)
    assert recipe.args == ("--max-tokens", "010", "0.90", "off", "null")
    assert recipe.env == {"A": "", "B": "1e3"}


WORDS = st.text(st.characters(min_codepoint=1, max_codepoint=0xD7FF))


@given(st.lists(WORDS.filter(lambda word: not word.startswith("-"))))
def test_any_text_that_json_can_quote_is_an_argument(tmp_path_factory, words):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(json.dumps({"lane": "vllm", "args": words}))
    assert list(Recipe.read(path).args) == words


@pytest.mark.parametrize("path", recipe_files().values(), ids=lambda path: path.stem)
def test_the_built_in_recipes_name_a_model_and_a_lane(path):
    assert Recipe.read(path).model
