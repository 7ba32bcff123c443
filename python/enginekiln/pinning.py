"""Makes a lane for a release, with its whole runtime locked."""

from pathlib import Path

from packaging.requirements import Requirement

from enginekiln.engine import ENGINES
from enginekiln.lane import Lane, Release
from enginekiln.releases import named_file
from enginekiln.resolver import resolve_requirements
from enginekiln.wheel import Wheel


def pin_lane(path: Path, release: Release, python: str) -> Lane:
    engine = release.wheel
    with Wheel(named_file(engine)) as wheel:
        needs = map(Requirement, wheel.header_values("METADATA", "Requires-Dist"))
    # uv allows a pre-release only where a direct requirement names one.
    prereleases = [
        str(need)
        for need in needs
        if need.specifier.prereleases and "extra" not in str(need.marker)
    ]
    pins, extras = resolve_requirements([f"{engine.name}=={engine.version}", *prereleases], python)
    runtime = tuple(pin for pin in pins if pin.name != engine.name)
    # FlashInfer compiles at run time, so it has nothing to prune.
    pruned = tuple(p.name for p in runtime if p.name in ENGINES and not p.file.endswith("-any.whl"))
    return Lane(path, release, python, pruned, runtime, extras)
