"""A lane, its series, Bazel's files, a CI workflow and a README."""

import re
from pathlib import Path
from string import Template

from enginekiln.base import git, transaction
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, say
from enginekiln.lanes.lane import LANES, Lane, later_path
from enginekiln.lanes.pinning import pin_lane
from enginekiln.lanes.specs import Spec

PIN = "tools/requirements.txt"
# Each file, and its template. Under their own names, Bazel and git would heed the templates.
_FILES = {
    ".bazelignore": "bazelignore",
    ".bazelrc": "bazelrc",
    ".github/workflows/enginekiln.yml": "workflow",
    ".gitignore": "gitignore",
    "BUILD.bazel": "build",
    "README.md": "readme",
    "WORKSPACE": "workspace",
    "tools/bazel": "bazel",
    PIN: "requirements",
}
_STAYS_THE_USERS = ("README.md", ".gitignore")


def lane_name(folder: Path) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", folder.resolve().name.lower()).strip("_")
    return name if name[:1].isalpha() else f"lane_{name}".rstrip("_")


def _rendered(template: str, values: dict[str, str]) -> bytes:
    text = Path(__file__).with_name("templates").joinpath(f"{template}.txt").read_text()
    return Template(text).substitute(values).encode()


def write_repository(folder: Path, spec: Spec, source: str | None) -> Lane:
    """A lane as `spec` gives its lock and its patches. `source` is enginekiln's own pin."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a new one.")
    name = lane_name(folder)
    path, series = folder / LANES / f"{name}.json", folder / "patches" / name
    wanted = {folder / file: template for file, template in _FILES.items()}
    kept = [folder / file for file in _STAYS_THE_USERS if (folder / file).exists()]
    if taken := [file for file in (*wanted, path, series) if file.exists() and file not in kept]:
        raise InputError(
            f"{taken[0]} is there already. Name another folder or, to add a lane to a repository, "
            "run `enginekiln pin` in it."
        )
    later: list[Lane] = []
    if spec.lane and spec.is_whole_lane:
        first, *rest = spec.lane.locks()
        lane = first._replace(path=path)
        later = [lock._replace(path=later_path(path, lock.cpu)) for lock in rest]
    else:
        say(f"Locking the runtime of {spec.release}")
        lane = pin_lane(path, spec)
    suffix = spec.target.suffix
    values = {"lane": name, "release": str(lane.release), "source": source or "git+URL@COMMIT"}
    values |= {"cpu": f" --cpu {spec.target.cpu}" if suffix else "", "suffix": suffix}
    files = {file: _rendered(wanted[file], values) for file in wanted if file not in kept}
    files[series / "series"] = b"# One patch a line, in the order in which they apply.\n"
    for file in spec.patches.rglob("*") if spec.patches else ():
        if spec.patches and file.is_file():
            files[series / file.relative_to(spec.patches)] = file.read_bytes()
    transaction.write_all(files | {lock.path: lock.render() for lock in (lane, *later)})
    (folder / "tools/bazel").chmod(0o755)
    if not any((parent / ".git").exists() for parent in (folder, *folder.resolve().parents)):
        git.output(folder, "init", "--quiet", "--initial-branch=main")
    for file in kept:
        note(f"{file} is yours, and stays as it is")
    if folder / ".gitignore" in kept:
        note("have git ignore /bazel-* and /.enginekiln/")
    if not source or source.startswith("git+file:"):
        others = "other machines" if source else "Bazel"
        note(f"for {others} and CI, name enginekiln's git URL in {folder / PIN}")
    return lane
