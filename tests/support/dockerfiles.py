"""Imports a Dockerfile in the test's own process."""

import json

from support import toy

from enginekiln.cli import main

SITE = "/usr/local/lib/python3.12/dist-packages"
FROM = "FROM vllm/vllm-openai:v9.0\n"


def sed(old, new, path=f"{SITE}/vllm/engine.py"):
    return f"sed -i 's/return {old}$/return {new}/' {path}"


def engine_with(*pairs):
    text = toy.ENGINE
    for old, new in pairs:
        text = text.replace(f"return {old}\n", f"return {new}\n")
    return text


class Dockerfiles:
    def __init__(self, importer, capsys):
        self._importer, self._capsys = importer, capsys

    def _stored(self):
        root = self._importer.root
        folders = ("patches", "third_party", "images", "recipes")
        paths = [path for folder in folders for path in root.glob(f"{folder}/**/*")]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def _call(self, text, options, name, spec):
        self._importer.write({name: text})
        words = [spec, name] if spec else [str(self._importer.wheel), name, "--patches", "patches"]
        code = main(["import", *words, *options])
        self.printed, self.said = self._capsys.readouterr()
        return code

    def run(self, text, *options, name="Dockerfile", spec=None):
        """What became of each line."""
        assert self._call(text, [*options, "--json"], name, spec) == 0, self.said
        self.result = json.loads(self.printed)
        return {row["line"]: row for row in self.result["instructions"]}

    def refusal(self, text, *options, name="Dockerfile", spec=None, expect=1):
        before = self._stored()
        assert self._call(text, options, name, spec) == expect, self.printed + self.said
        assert self._stored() == before
        return self.said.partition("error: ")[2]
