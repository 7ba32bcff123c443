"""What a lane or a recipe declares for its image: reading it, writing it, and refusing secrets."""

import random
from pathlib import Path

import pytest

from enginekiln.base import transaction
from enginekiln.base.errors import InputError
from enginekiln.lanes import image_writer, system_packages
from enginekiln.lanes.image_settings import ImageFile, ImageSettings
from enginekiln.lanes.recipe import Recipe, find_lane

TOKEN = "hf_" + "a1B2" * 9
AWKWARD = ["", " ", "0.90", "010", "True", "off", "~", "null", "a: b", "#x", "é\n\t'\"", "[", "$X"]


@pytest.fixture
def lane(tmp_path):
    return find_lane("vllm")._replace(path=tmp_path / "third_party/lanes/mine.json")


def declare(lane, text):
    (path := lane.root / "images/mine.yaml").parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_a_lane_that_declares_nothing_has_no_settings_and_gets_no_file(lane):
    assert lane.image() == ImageSettings()
    assert image_writer.add_to_lane(lane, ImageSettings()) == {}


@pytest.mark.parametrize("seed", range(20))
def test_what_is_written_is_read_back(lane, seed):
    pick = (chance := random.Random(seed)).choice
    settings = ImageSettings(
        env={f"V{n}": pick(AWKWARD) for n in range(5)},
        files={
            "/a/b c.bin": ImageFile(
                chance.randbytes(50), pick([None, 0o600, 0o4755]), owner=(7, 8)
            ),
            "/a/run": ImageFile(b"#!/bin/sh\r\n", pick([0o755, 0o644])),
            "/a/empty": ImageFile(b""),
            "/a/link": ImageFile(link="../x y"),
            "/a/folder": ImageFile(mode=pick([None, 0o1777])),
        },
        entrypoint=pick([None, (), tuple(chance.sample(AWKWARD, 4))]),
        command=pick([None, (), tuple(chance.sample(AWKWARD, 4))]),
        workdir="/work dir",
        user=pick(["", "1000:1000", "nobody"]),
        labels={pick(AWKWARD[1:]): pick(AWKWARD)},
        healthcheck={"Test": ["CMD", pick(AWKWARD)], "Interval": chance.randrange(1, 10**12)},
        ports=("80/tcp", "53/udp"),
        volumes=("/data",),
        stop_signal="SIGINT",
        packages=("ffmpeg", "jq>=1.7"),
    )
    transaction.write_all(image_writer.add_to_lane(lane, settings))
    assert lane.image()._replace(files={}) == settings._replace(files={})
    assert lane.image().loaded_files() == settings.loaded_files()

    recipe = Recipe(lane.root / "recipes/chat.yaml", "mine", "m", tuple(AWKWARD), image=settings)
    transaction.write_all(image_writer.new_recipe(recipe))
    read = Recipe.read(recipe.path, is_lane_checked=False)
    assert (read.args, read.image.loaded_files()) == (recipe.args, settings.loaded_files())


def test_adding_keeps_the_users_comments_and_spelling(lane):
    path = declare(
        lane, "\ufeff# Why\r\nenv:\r\n  A: True  # on\r\n  PATH: /a:$PATH\r\nlabels:\r\n"
    )
    added = ImageSettings(env={"PATH": "/b:${PATH}", "B": "0.90"}, user="7")
    transaction.write_all(image_writer.add_to_lane(lane, added))
    assert lane.image().env == {"A": "True", "PATH": "/b:/a:$PATH", "B": "0.90"}
    assert "# Why" in path.read_text()
    assert "A: True  # on" in path.read_text()


@pytest.mark.parametrize(
    "settings",
    [
        ImageSettings(env={"HF_TOKEN": "abc"}),
        ImageSettings(env={"ANYTHING": TOKEN}),
        ImageSettings(labels={"source": "https://me:pw@example.com"}),
        ImageSettings(entrypoint=("vllm", "serve", "--api-key", "abc")),
        ImageSettings(command=("sh", "-c", "VLLM_API_KEY=abc vllm serve")),
        ImageSettings(healthcheck={"Test": ["CMD", "curl", "-H", f"Bearer {TOKEN}"]}),
        ImageSettings(files={"/root/.netrc": ImageFile(b"machine x")}),
        ImageSettings(files={"/s.sh": ImageFile(b"#!/bin/sh\nexport HF_TOKEN=abc\n")}),
        ImageSettings(files={"/s.py": ImageFile(b"login(api_key='abc')")}),
        ImageSettings(files={"/c.json": ImageFile(b'{"password": "abc"}')}),
        ImageSettings(files={"/k": ImageFile(b"-----BEGIN EC PRIVATE KEY-----\nMHcC")}),
    ],
)
def test_a_secret_is_refused_and_not_repeated(lane, settings):
    with pytest.raises(InputError, match=r"secret|login") as refusal:
        image_writer.add_to_lane(lane, settings)
    assert not any(word in str(refusal.value) for word in ("abc", TOKEN, ":pw@"))
    assert not (lane.root / "images").exists()


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/s.sh", 'export HF_TOKEN="${HF_TOKEN}"\nvllm serve --api-key "$KEY" --max-tokens 5'),
        ("/s.py", 'client(api_key="EMPTY", password=options.password)'),
        ("/m/special_tokens_map.json", '{"eos_token": "</s>", "password": 3918}'),
        ("/etc/ssl/own.pem", "-----BEGIN CERTIFICATE-----\nMIIB"),
    ],
)
def test_a_file_that_only_speaks_of_secrets_is_taken(path, content):
    files = ImageSettings(files={path: ImageFile(content.encode())}).loaded_files()
    assert files[path].source == content.encode()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("enviroment: {}", r"mine.yaml:1: unknown key 'enviroment'"),
        ("entrypoint: vllm serve", "takes a list"),
        ("files: {etc/a: a}", "Write it like /a/b"),
        ("files: {/a: ../a}", "no path inside the workspace"),
        ("files: {/a: missing}", "there is no such file"),
        ("files: {/a: {link: b}, /a/c: {}}", "/a is no folder"),
        ("files: {/a: {mode: 999}}", "Write it like 755"),
        ("healthcheck: {test: [curl]}", "needs a 'test' like"),
        ("healthcheck: {test: [NONE], timeout: 5}", "Write it like 30s"),
        ("ports: [70000]", "there is no port 70000"),
    ],
)
def test_a_mistake_is_named(lane, text, message):
    declare(lane, text)
    with pytest.raises(InputError, match=message):
        lane.image().loaded_files()


def test_a_users_file_is_not_overwritten(lane):
    (own := lane.root / Path("images/mine/a")).parent.mkdir(parents=True)
    own.write_text("mine")
    with pytest.raises(InputError, match="is in the way"):
        image_writer.add_to_lane(lane, ImageSettings(files={"/a": ImageFile(b"other")}))


def test_only_apts_names_that_we_know_become_packages():
    names = ["libibverbs1", "vim", "libavcodec-dev", "ibverbs-providers", "libavahi-core7"]
    assert system_packages.for_apt(names) == (("ffmpeg", "rdma-core"), ["vim", "libavahi-core7"])
