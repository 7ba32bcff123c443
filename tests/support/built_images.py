"""Writes images as a builder would, with a history, and imports them in the test's process."""

import json
import shutil
from functools import partial

from support import images, toy

from enginekiln.cli import main
from enginekiln.fetch import store

SITE = images.SITE
UPSTREAM = {"Entrypoint": ["vllm", "serve"]}


def site(files):
    return {f"{SITE}/{name}": content for name, content in files.items()}


def deleted(*paths):
    return {"{}/.wh.{}".format(*path.rpartition("/")[::2]): "" for path in paths}


def run(command, files):
    """A RUN as BuildKit records it."""
    return f"RUN /bin/sh -c {command} # buildkit", files


def copy(words, files):
    return f"COPY {words} # buildkit", files


class BuiltImages:
    """A release with two requirements, and a lane `toy` for it."""

    _first = None  # Locking is slow, so later tests copy the first one's index and lock.

    def __init__(self, project, capsys):
        self.project, self.root, self._capsys, self._count = project, project.root, capsys, 0
        self.wheels = {"vllm": toy.publish(project.index, requires=["models", "spare"])}
        for version in ("1.0", "2.0"):
            files = {"models/__init__.py": "", "models/net.py": f"VERSION = {version}\n"}
            self.publish("models", version, files)
            for name, requires in {"spare": (), "codec": (), "sound": ["codec"]}.items():
                self.publish(name, version, {f"{name}.py": f"# {version}\n"}, requires)
        if not BuiltImages._first:
            self.command("pin", "toy", "vllm==9.0")
            paths = [*project.index.iterdir(), self.root / "third_party/lanes/toy.json"]
            BuiltImages._first = {path.relative_to(self.root): path.read_bytes() for path in paths}
        for path, data in BuiltImages._first.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_bytes(data)
        # With these stored, no test has to start pip to download them.
        for wheel in project.index.iterdir():
            store.add(partial(shutil.copyfile, wheel))

    def publish(self, name, version, files, requires=()):
        wheel = toy.write_wheel(self.project.index, files, name, version, requires)
        self.wheels[f"{name}=={version}"] = wheel

    def installed(self, *names):
        return {k: v for name in names for k, v in images.as_installed(self.wheels[name]).items()}

    def uninstalled(self, name):
        paths = {"/".join(path.split("/")[:6]) for path in self.installed(name)}
        return deleted(*paths)

    def base(self, *packages):
        """The steps of an image like upstream's."""
        packages = packages or ("vllm", "models==2.0", "spare==2.0")
        return [
            ("ADD rootfs.tar /", images.system() | images.python()),
            run("pip install vllm", self.installed(*packages)),
            'ENTRYPOINT ["vllm" "serve"]',
        ]

    def write(self, *steps, base=None, **settings):
        """Each step is its text, with its layer's files if it has a layer."""
        self._count += 1
        steps = [(s, None) if isinstance(s, str) else s for s in (*(base or self.base()), *steps)]
        history = [{"created_by": text, "empty_layer": files is None} for text, files in steps]
        layers = [files for _, files in steps if files is not None]
        folder = self.root / f"image{self._count}"
        return images.write_layout(folder, *layers, history=history, **(UPSTREAM | settings))

    def command(self, *words, expect=0):
        code = main(list(map(str, words)))
        self.printed, self.said = self._capsys.readouterr()
        assert code == expect, self.printed + self.said

    def take(self, image, *options, lane="toy"):
        """Gives the differences that are left, by their names."""
        self.command("import", lane, f"oci:{image}", "--json", *options)
        self.report = json.loads(self.printed)
        return {each["name"]: each for each in self.report["differences"]}

    def stored(self):
        paths = (
            p for top in ("patches", "third_party", "images") for p in self.root.glob(f"{top}/**/*")
        )
        return {path: path.read_bytes() for path in paths if path.is_file()}

    def refusal(self, image, *options, lane="toy", expect=1):
        before = self.stored()
        self.command("import", lane, f"oci:{image}", *options, expect=expect)
        assert self.stored() == before
        return self.said.partition("error: ")[2]

    def series(self, folder="toy"):
        return (self.root / "patches" / folder / "series").read_text().split()

    def built(self, spec="toy"):
        self.command("build", spec, "--arch", "sm120", "-o", "out")
        return toy.members(self.root / self.printed.strip())

    def versions(self):
        return {pin["name"]: pin["version"] for pin in self.project.lock()["runtime"]}
