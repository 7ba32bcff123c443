"""Tests the import of a Compose service as a recipe."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy
from support.dockerfiles import SITE, engine_with

from enginekiln.cli import main
from enginekiln.importer.compose.text import interpolate, read_env_file, split_words
from enginekiln.lanes.recipe import Recipe

HEAD = "services:\n  chat:\n    image: vllm/vllm-openai:v9.0\n"


@pytest.fixture
def compose(project, docker, capsys):
    toy.publish(project.index)
    assert main(["pin", "toy", "vllm==9.0"]) == 0
    capsys.readouterr()

    def run(text, *options, recipe="chat"):
        docker.run(text, *options, name="compose.yaml", spec="toy")
        return Recipe.read(project.root / f"recipes/{recipe}.yaml")

    return run


def engine_of(project, recipe):
    assert main(["build", recipe, "--arch", "sm120", "-o", f"out-{recipe}"]) == 0
    files = toy.members(next(project.root.glob(f"out-{recipe}/*.whl")))
    return {name: files[f"vllm/{name}.py"].decode() for name in ("engine", "vendored")}


def test_a_service_becomes_a_recipe_with_its_files(project, importer, docker, compose):
    importer.write(
        {
            "fixed.py": engine_with((1, 10)),
            "chat.jinja": "{{ messages }}\n",
            "cache/blob": "data",
            ".env": "LENGTH=4096 # tokens\n",
            "more.env": "A=from-file\nB='$LENGTH'\n",
        }
    )
    text = f"""\ufeffx-shared: &shared
  ipc: host
  environment: {{A: 0.90, FLAG: True, HF_TOKEN: "${{NO_SUCH_HF_TOKEN:?}}", NO_SUCH_NAME: }}
services:
  web: {{image: nginx}}
  vllm:
    <<: *shared
    image: vllm/vllm-openai:${{NO_SUCH_TAG:-v9.0}}
    env_file: more.env
    command: >
      --max-model-len $LENGTH --model ${{MODEL:?}}
      --hf-overrides '{{"a": "$$b"}}'
    volumes:
      - ./fixed.py:{SITE}/vllm/engine.py:ro
      - {{type: bind, source: chat.jinja, target: /etc/chat.jinja}}
      - ./cache:/root/.cache/huggingface
"""
    recipe = compose(text.replace("\n", "\r\n"), "--env", "MODEL=org/name", recipe="toy-vllm")
    assert recipe.model == "org/name"
    assert recipe.args == ("--max-model-len", "4096", "--hf-overrides", '{"a": "$b"}')
    assert recipe.env == {"A": "0.9", "B": "$LENGTH", "FLAG": "true"}
    files = {path: file.source for path, file in recipe.image.loaded_files().items()}
    assert files == {"/etc/chat.jinja": b"{{ messages }}\n"}
    left = " ".join(text for row in docker.result["instructions"] for text in row["left"])
    assert all(word in left for word in ("ipc", "HF_TOKEN", "/root/.cache/huggingface"))
    assert engine_of(project, "toy-vllm")["engine"] == engine_with((1, 10))


def test_an_entry_point_that_patches_is_run_up_to_the_server(project, importer, compose):
    importer.write({"fixes/a.diff": toy.engine_diff("return 5", "return 55")})
    recipe = compose(f"""{HEAD}    volumes: [./fixes:/fixes:ro]
    environment: [EAGER=1, GONE=1]
    entrypoint:
      - bash
      - -c
      - |
        patch -p1 -d {SITE} < /fixes/a.diff
        export MODE=fast PATH=/fixes:$$PATH; unset GONE
        exec python3 -m vllm.entrypoints.openai.api_server $${{EAGER:+--enforce-eager}} "$$@"
      - --
    command: [--model=m, --seed, "a b"]
""")
    assert (recipe.model, recipe.args) == ("m", ("--enforce-eager", "--seed", "a b"))
    assert (recipe.env, recipe.image.env) == (
        {"EAGER": "1", "MODE": "fast"},
        {"PATH": "/fixes:$PATH"},
    )
    assert recipe.image.entrypoint is None
    assert engine_of(project, "chat")["engine"] == engine_with((5, 55))


def test_an_entry_point_that_asks_the_machine_stays_one(compose):
    script = 'exec vllm serve -tp "$(nvidia-smi -L | wc -l)" "$@"'
    text = f"{HEAD}    entrypoint: [sh, -c, '{script.replace('$', '$$')}', --]\n    command: m\n"
    recipe = compose(text)
    assert (recipe.image.entrypoint, recipe.args) == (("sh", "-c", script, "--"), ("m",))


def test_services_of_one_lane_keep_their_own_engine_files(project, importer, compose):
    importer.write({"a.py": engine_with((1, 10)), "b.py": engine_with((2, 20)), "c.py": "C = 1\n"})
    for name, target in (("a", "engine"), ("b", "engine"), ("c", "vendored")):
        text = f"{HEAD}    command: m\n    volumes: [./{name}.py:{SITE}/vllm/{target}.py]\n"
        compose(text.replace("chat", name), recipe=name)
    stock = {"engine": toy.ENGINE, "vendored": "VENDORED = 1\n"}
    assert engine_of(project, "a") == stock | {"engine": engine_with((1, 10))}
    assert engine_of(project, "b") == stock | {"engine": engine_with((2, 20))}
    assert engine_of(project, "c") == stock | {"vendored": "C = 1\n"}


def test_bad_services_are_refused_and_change_nothing(docker, compose):
    edit = f"nvidia-smi && echo >> {SITE}/vllm/engine.py; vllm serve m"
    for text, words in {
        "    command: m --api-key abc\n": "compose.yaml:4: --api-key is a secret",
        "    command: --model ${NO_SUCH_MODEL} -x\n": "its model is empty",
        "    command: ${NO_SUCH_MODEL:?}\n": "Give it as --env NO_SUCH_MODEL=VALUE",
        "    command: m && echo\n": "has a & that no shell would read",
        "    entrypoint: [sh, -c, 'true']\n": "does not start vllm's server",
        f"    entrypoint: [sh, -c, '{edit}']\n": "needs the base image's nvidia-smi",
        f"    volumes: [./gone.py:{SITE}/vllm/engine.py]\n": "there is no gone.py",
        "    extends: chat\n": "cannot extend the service 'chat'",
        "  other:\n    image: vllm/vllm-openai\n": "compose.yaml#SERVICE. It has these: chat other",
    }.items():
        code = 2 if "#SERVICE" in words else 1
        assert words in docker.refusal(HEAD + text, name="compose.yaml", spec="toy", expect=code)
    other = HEAD.replace("9.0", "8.0")
    assert "it starts from vllm 8.0" in docker.refusal(other, name="compose.yaml", spec="toy")
    assert compose(f"{HEAD}    command: m --api-key abc -x\n", "--force").args == ("-x",)
    assert "exists already" in docker.refusal(HEAD, name="compose.yaml", spec="toy")


NAMES = st.sampled_from(["FULL", "EMPTY", "UNSET"])
PLAIN = st.text("ab. ", max_size=3).map(".{}".format)
TEXTS = st.recursive(
    PLAIN | NAMES.map("${}.".format) | NAMES.map("${{{}}}".format),
    lambda inner: st.builds(
        "${{{}{}{}}}".format, NAMES, st.sampled_from([":-", "-", ":+", "+"]), inner
    ),
    max_leaves=3,
)


@given(st.lists(TEXTS, max_size=3).map("".join))
def test_variables_are_filled_in_as_by_a_shell(text):
    known = {"FULL": "a b", "EMPTY": ""}
    expected = subprocess.check_output(["/bin/sh", "-c", f'printf %s "{text}"'], env=known)
    assert interpolate(text, lambda name, _: known.get(name)) == expected.decode()


@given(
    st.lists(st.sampled_from(["a", " ", "'a \"b'", '"c \\" d"', "\\ ", "''", "{1}"])).map("".join)
)
def test_a_command_is_split_as_by_a_shell(line):
    script = f'for word in {line}; do printf "%s\\n" "$word"; done'
    assert (
        split_words(line)
        == subprocess.check_output(["/bin/sh", "-c", script], text=True).splitlines()
    )


def test_an_env_file_is_read_as_by_compose(tmp_path):
    text = "# A comment\nexport A=1 # one\nB=\"x\\n$A\"\nC='$A'\n\nD: a#b\nE=\nF\nG=${Z:-$A}"
    (tmp_path / "env").write_text(text)
    expected = {"A": "1", "B": "x\n1", "C": "$A", "D": "a#b", "E": "", "F": "outer", "G": "1"}
    assert read_env_file(tmp_path / "env", {"F": "outer"}) == expected


def test_an_sglang_service_that_is_built_and_extends_another(project, importer):
    wheel = toy.write_wheel(project.root, {"sglang/__init__.py": "", "sglang/a.py": ""}, "sglang")
    assert main(["pin", "toy", str(wheel)]) == 0
    importer.write({"a.py": "A = 2\n"})
    importer.write(
        {
            "compose.yaml": """services:
  base:
    build: .
    environment: [A=1, B=2]
    command: python3 -m sglang.launch_server --tp 2 --model-path org/name
  fast:
    extends: base
    environment: {B: 010}
    volumes: [./a.py:/app/sglang/a.py]
"""
        }
    )
    assert main(["import", "toy", "compose.yaml#fast", "--site", "/app"]) == 0
    recipe = Recipe.read(project.root / "recipes/fast.yaml")
    assert (recipe.model, recipe.args, recipe.env) == (
        "org/name",
        ("--tp", "2"),
        {"A": "1", "B": "8"},
    )
    assert (
        "+++ b/python/sglang/a.py\n@@ -0,0 +1" in (project.root / "patches/toy/a.patch").read_text()
    )
