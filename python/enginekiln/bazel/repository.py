"""Fills a Bazel repository with the part of a lane's build graph that one product needs."""

import functools
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.bazel.build_file import BuildFile
from enginekiln.gpu.arch import ARCHITECTURES
from enginekiln.lanes.lane import LANES, Lane
from enginekiln.lanes.specs import CompileOptions, Spec
from enginekiln.patches.series import read_series_if_any
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.graph.package import SEVERAL
from enginekiln.pipeline.runner import local_runner
from enginekiln.pipeline.selection import Series, with_companions
from enginekiln.pipeline.step import Step

# Bazel reads --archs only after this has run. So the graph for `several` is that for all
# architectures, and the rule `step` narrows it to the chosen ones.
_CHOICES = {str(arch): (arch,) for arch in ARCHITECTURES} | {SEVERAL: ARCHITECTURES}


class Variant(NamedTuple):
    """One repository of a lane: a product, and the flags that add compiles."""

    repository: str
    product: str  # The name of a method of `Graph`.
    extensions: bool
    ptx: bool


def write_repository(
    *, lane: str, cpu: str, patches: Path, base: str, variants: Sequence[str], rules: str, out: Path
) -> None:
    """Write the last of the `variants`, each of which is JSON. The working folder is the workspace.

    A step that an earlier variant has too is taken from there, so Bazel runs it once for all.
    This prints, as JSON, the files that Bazel must watch beyond the lane's own.
    """
    lock = _read_lock(lane, cpu)
    *earlier, own = (Variant(**json.loads(text)) for text in variants)
    with local_runner() as runner:

        @functools.cache
        def graph(compiling: CompileOptions) -> Graph:
            spec = Spec(lock.release, lock.target, lock, patches, compiling=compiling)
            series = Series(spec, read_series_if_any(patches))
            is_alone = own.product == "wheel"
            all_series = [series] if is_alone else with_companions(spec, series.patches, patches)
            return Graph(all_series, runner, base or None)

        def products(variant: Variant) -> dict[str, Step]:
            make = getattr(graph(CompileOptions(variant.extensions, variant.ptx)), variant.product)
            return {name: make(archs) for name, archs in _CHOICES.items()}

        roots, owners = products(own), dict[str, str]()
        for variant in earlier:
            with suppress(InputError):  # A lane may lack a product, and still have a later one.
                _claim(products(variant).values(), variant.repository, owners)
    file = BuildFile(own.repository, out, owners, rules)
    for step in _claim(roots.values(), own.repository, owners):
        file.add_step(step)
    for name, step in roots.items():
        file.add_alias(name, step)
    file.write()
    print(json.dumps(_base_files(base, str(roots[SEVERAL].arguments.get("base", "")))))


def _read_lock(name: str, cpu: str) -> Lane:
    if not (path := LANES / f"{name}.json").is_file():
        raise InputError(f"there is no {path}. Write a lane with `enginekiln pin`.")
    if not (lock := (first := Lane.read(path)).lock_for(cpu)):
        raise InputError(
            f"the lane {name} has no lock for {cpu}. Add one with `{first.pin_command(cpu)}`."
        )
    return lock


def _claim(steps: Iterable[Step], repository: str, owners: dict[str, str]) -> list[Step]:
    """Give the repository those of the steps and their inputs that have none, and list them."""
    claimed = []
    for step in steps:
        if step.key not in owners:
            owners[step.key] = repository
            claimed += [*_claim(step.inputs, repository, owners), step]
    return claimed


def _base_files(given: str, opened: str) -> list[str]:
    """List the files whose change means another base image, and refuse a tag, which can move."""
    if os.path.isabs(opened):
        path = Path(opened if os.path.exists(opened) else opened.rpartition(":")[0])
        return [str(path / "index.json" if path.is_dir() else path)]
    if given and "@sha256:" not in given:
        raise InputError(f'the tag {given} can move. Give engine_lane `base = "{opened}"`.')
    return []
