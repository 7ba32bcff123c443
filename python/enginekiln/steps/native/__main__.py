"""For Bazel's repository rule: writes the plan's recipes and links, and their targets.

Each action depends on the contents of its own files, so a new copy recompiles only what changed.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.engines.source import SourceTree, open_tree
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.releases import indexed_sdist
from enginekiln.lanes.source_overlay import SOURCES, overlay_source
from enginekiln.patches.series import read_series_if_any
from enginekiln.steps.native import headers
from enginekiln.steps.native.jobs import jobs_of, torch_fixes
from enginekiln.steps.plan import make_plan


def _targets(base: SourceTree, request: dict[str, str]) -> dict[str, object]:
    """There are none for a series that is refused: the action that makes its plan says why."""
    try:
        patches = read_series_if_any(Path(request["patches"]))
    except InputError:
        return {}
    target = Lane.read(Path(request["lock"])).target.on(parse_arch(request["arch"]))
    everything = bool(request["everything"])
    plan = make_plan(base, patches, target, lambda: Path(request["tools"]), survey=everything)
    if plan.refusal or not plan.native:
        return {}
    extensions, sets = dict[str, list[dict[str, object]]](), set[str]()
    for link, compiles in jobs_of(plan, everything):
        name = link.rebuilt.extension
        atomic.write_bytes(Path(f"{name}.json"), link.render())
        units = extensions.setdefault(name, [])
        for index, each in enumerate(compiles):
            # The file's own name may be no label.
            label = f"{name}/" + re.sub(r"[^\w.-]", ".", each.source.removeprefix("csrc/"))
            label += f".{index}" * any(label == unit["name"] for unit in units)
            each.write(Path(f"{label}.zip"))
            fields = {"source": each.source, "headers": each.headers, "memory_gb": each.memory_gb}
            units.append({"name": label, **fields})
            sets.update(each.headers)
    fixes = [f"torch-fix-{index}.patch" for index in range(len(torch_fixes(plan.native)))]
    for name, data in zip(fixes, torch_fixes(plan.native).values(), strict=True):
        atomic.write_bytes(Path(name), data)
    wanted = {name: headers.SETS[name].locks for name in sorted(sets)}
    return {"extensions": extensions, "headers": wanted, "fixes": fixes}


def main(request: dict[str, str]) -> None:
    """The lane's files lie beside its lock."""
    lock = Path(request["lock"])
    release = Lane.read(lock).release
    assert release.sdist
    wheel, sdist = lock.with_name(release.wheel.file), lock.with_name(release.sdist.file)
    with tempfile.TemporaryDirectory() as scratch:
        if release.source:
            overlay_source(
                wheel, sdist, lock.with_name(release.source.file), release.version, Path(scratch)
            )
            (wheel,) = Path(scratch).glob("*.whl")
            indexed = Path(scratch, SOURCES)
        else:
            indexed = indexed_sdist(release.sdist, lambda: sdist)
        with open_tree(wheel, indexed) as base:
            Path("targets.json").write_text(json.dumps(_targets(base, request)))


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(json.loads(sys.argv[1]))))
