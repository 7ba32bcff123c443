"""The manual's Compose file and Kubernetes manifest."""

import json
import subprocess

from support import manual

from enginekiln.fetch.toolchains import installed

PAGE, NAME = "docs/deploy.md", "registry.example/team/qwen:v1"


def test_docker_compose_takes_the_compose_file(tmp_path):
    (tmp_path / "compose.yaml").write_text(manual.blocks(PAGE, "yaml")[0])
    program = installed("compose") / "bin/docker-compose"
    words = [program, "config", "--format=json"]
    read = subprocess.check_output(words, cwd=tmp_path, env={"HF_TOKEN": "given"})
    service = json.loads(read)["services"]["qwen"]
    assert (service["image"], service["environment"]["HF_TOKEN"]) == (NAME, "given")


def test_podman_starts_a_recipe_from_the_kubernetes_manifest(project, build, podman):
    (project.root / "recipes").mkdir()
    (project.root / "recipes/qwen.yaml").write_text("lane: toy\nmodel: m\nargs: [--port, 8000]")
    podman("tag", podman.load(build(spec="qwen")), NAME)
    # A pod needs a container that only waits, and conda-forge's Podman has no program for that.
    waiting = "lane: toy\nimage: {entrypoint: [sleep, infinity]}"
    (project.root / "recipes/pause.yaml").write_text(waiting)
    podman.load(build(spec="pause"))
    (manifest := project.root / "qwen.yaml").write_text(manual.blocks(PAGE, "yaml")[1])
    podman("kube", "play", "--network=none", "--start=false", manifest)
    podman("pod", "start", "qwen-pod")
    line = "curl -sf --retry 9 --retry-all-errors 127.0.0.1:8000/cache/home/.cache/vllm/"
    assert "written-by-1000" in podman("exec", "qwen-pod-server", *line.split())
