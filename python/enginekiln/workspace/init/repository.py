"""Writes a new repository: a lane, its series, Bazel's files, a CI workflow and a README."""

import re
from pathlib import Path
from string import Template

from enginekiln.base import git, transaction
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, say
from enginekiln.gpu.arch import ARCHITECTURES
from enginekiln.lanes.lane import LANES, Lane, later_path
from enginekiln.lanes.pinning import pin_lane
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import Target
from enginekiln.workspace.init.builds import Build

_PIN_FILE = "tools/requirements.txt"
_WORKFLOW = ".github/workflows/enginekiln.yml"
# The template of each file. They have other names, so that Bazel and git do not obey them here.
_TEMPLATES = {
    ".bazelignore": "bazelignore",
    ".bazelrc": "bazelrc",
    _WORKFLOW: "workflow",
    ".gitignore": "gitignore",
    "BUILD.bazel": "build",
    "MODULE.bazel": "module",
    "README.md": "readme",
    "tools/bazel": "bazel",
    _PIN_FILE: "requirements",
}
_NEVER_OVERWRITTEN = ("README.md", ".gitignore")


def lane_name(folder: Path) -> str:
    """Turn a folder's name into a valid name for a lane."""
    name = re.sub(r"[^a-z0-9]+", "_", folder.resolve().name.lower()).strip("_")
    return name if name[:1].isalpha() else f"lane_{name}".rstrip("_")


def _rendered(template: str, values: dict[str, str]) -> bytes:
    text = Path(__file__).with_name("templates").joinpath(f"{template}.txt").read_text()
    return Template(text).substitute(values).encode()


def write_repository(folder: Path, spec: Spec, own_pin: str | None, builds: list[Build]) -> Lane:
    """Write the repository and return its lane. If `spec` is a lane, copy its locks and patches."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a new one.")
    name = lane_name(folder)
    path, series = folder / LANES / f"{name}.json", folder / "patches" / name
    wanted = {folder / file: template for file, template in _TEMPLATES.items()}
    existing = [folder / file for file in _NEVER_OVERWRITTEN if (folder / file).exists()]
    # A MODULE.bazel would take the place of a WORKSPACE file.
    new = (file for file in (*wanted, folder / "WORKSPACE", path, series) if file not in existing)
    if taken := list(filter(Path.exists, new)):
        raise InputError(
            f"{taken[0]} is there already. Name another folder or, to add a lane to a repository, "
            "run `enginekiln pin` in it."
        )
    other_locks: list[Lane] = []
    if spec.lane and spec.is_whole_lane:
        first, *rest = spec.lane.locks()
        lane = first._replace(path=path)
        other_locks = [lock._replace(path=later_path(path, lock.cpu)) for lock in rest]
    else:
        say(f"Locking the runtime of {spec.release}")
        lane = pin_lane(path, spec)
    arch, cpu = builds[0]
    suffix = Target(cpu).suffix
    values = {"lane": name, "release": str(lane.release), "source": own_pin or "git+URL@COMMIT"}
    values |= {"cpu": f" --cpu {cpu}" if suffix else "", "suffix": suffix, "arch": str(arch)}
    values["builds"] = "\n".join(f"          - {{arch: {b.arch}, cpu: {b.cpu}}}" for b in builds)
    extra = ",".join(str(b.arch) for b in builds if b.arch not in ARCHITECTURES)
    values["extra_archs"] = extra and f"common --repo_env=EXTRA_ARCHS={extra}\n"
    files = {file: _rendered(wanted[file], values) for file in wanted if file not in existing}
    if lane.release.is_on_an_index:  # `upgrade` refuses to move any other base to `latest`.
        files[folder / _WORKFLOW] += _rendered("upgrade_job", values)
    files[series / "series"] = b"# One patch a line, in the order in which they apply.\n"
    for file in spec.patches.rglob("*") if spec.patches else ():
        if spec.patches and file.is_file():
            files[series / file.relative_to(spec.patches)] = file.read_bytes()
    transaction.write_all(files | {lock.path: lock.render() for lock in (lane, *other_locks)})
    (folder / "tools/bazel").chmod(0o755)
    if not any((parent / ".git").exists() for parent in (folder, *folder.resolve().parents)):
        git.output(folder, "init", "--quiet", "--initial-branch=main")
    for file in existing:
        note(f"{file} is yours, and stays as it is")
    if folder / ".gitignore" in existing:
        note("have git ignore /bazel-* and /.enginekiln/")
    if not own_pin or own_pin.startswith("git+file:"):
        others = "other machines" if own_pin else "Bazel"
        note(f"for {others} and CI, name enginekiln's git URL in {folder / _PIN_FILE}")
    return lane
