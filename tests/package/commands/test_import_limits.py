"""Tests that scripts, Dockerfiles and Compose files store what a built image's import would."""

import pytest
from support.dockerfiles import FROM, SITE

from enginekiln.cli import main
from enginekiln.importer.storable import too_large
from enginekiln.lanes.image_settings import ImageSettings
from enginekiln.lanes.recipe import Recipe

TOKEN = "hf_" + "a1B2" * 9
FILES = {"app/chat.jinja": "x", "app/token.txt": "x", "app/added_tokens.json": "{}"}
FILES |= {"big/config.json": "{}", "big/weights": "x" * (10**7 + 1)}
STORED = {"/app/chat.jinja", "/app/added_tokens.json"}


@pytest.fixture
def lane(importer, capsys):
    assert main(["pin", "toy", "vllm==9.0"]) == 0
    capsys.readouterr()
    importer.write(FILES)


def test_a_step_with_too_much_keeps_only_the_files_that_are_named():
    assert not too_large(dict.fromkeys("abcde", 10**7))
    assert too_large(dict.fromkeys("abcdef", 10**7), named="a").keys() == set("bcdef")
    assert too_large({"a": 10**7 + 1, "b": 1}, named="a").keys() == {"a"}
    assert [len(too_large(dict.fromkeys(range(n), 0))) for n in (2000, 2001)] == [0, 2001]


@pytest.mark.usefixtures("lane")
def test_a_dockerfile_leaves_large_files_and_those_named_like_secrets(project, docker):
    steps = "COPY app /app\nCOPY big /big\nCOPY app/token.txt /etc/\nENV WORDS=/etc/token.txt\n"
    rows = docker.run(FROM + steps, spec="toy")
    stored = ImageSettings.of_lane(project.root, "toy").files.keys()
    assert stored == {*STORED, "/big/config.json", "/etc/token.txt"}
    assert "mount /app/token.txt" in rows[2]["left"][0]
    assert "mount /big/weights" in rows[3]["left"][0]


@pytest.mark.usefixtures("lane")
def test_a_mount_is_judged_whole_however_many_hidden_files_it_has(project, importer, docker):
    importer.write({f"app/.cache/{n}": "" for n in range(2001)})
    service = "{image: 'vllm/vllm-openai:v9.0', volumes: ['./app:/app:ro', './big:/big:ro']}"
    docker.run(f"services:\n  chat: {service}\n", name="compose.yaml", spec="toy")
    assert Recipe.read(project.root / "recipes/chat.yaml").image.files.keys() == STORED


def test_a_secret_that_an_edit_adds_stops_the_import(importer, docker):
    code = f"echo 'KEY = \"{TOKEN}\"' >> {SITE}/vllm/engine.py"
    for said in (importer.text("fix.sh", code, expect=1), docker.refusal(f"{FROM}RUN {code}\n")):
        assert "vllm/engine.py holds a secret" in said
        assert TOKEN not in said
    assert "holds a secret" in importer.run("fix.sh", "--force")
    importer.text("next.sh", f"echo 'OTHER = 1' >> {SITE}/vllm/engine.py")
    assert importer.changes()["vllm/engine.py"].endswith(f'KEY = "{TOKEN}"\nOTHER = 1\n')
