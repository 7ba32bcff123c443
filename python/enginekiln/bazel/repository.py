"""Fills a Bazel repository with the part of a lane's build graph that one product needs."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.bazel.build_file import BuildFile
from enginekiln.gpu.arch import ARCHITECTURES, Archs, parse_archs
from enginekiln.lanes import system_packages
from enginekiln.lanes.image_settings import settings_path
from enginekiln.lanes.lane import LANES, Lane
from enginekiln.lanes.recipe import find, recipe_files
from enginekiln.lanes.specs import CompileOptions, Spec
from enginekiln.lanes.target import Target
from enginekiln.patches.series import read_series_if_any
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.graph.package import SEVERAL, step_name
from enginekiln.pipeline.runner import local_runner
from enginekiln.pipeline.selection import own_series, series_of
from enginekiln.pipeline.step import Argument, Step

# Bazel reads --archs only after this has run. So the graph for `several` is that for all
# architectures, and the rule `step` narrows it to the chosen ones.
_CHOICES = {str(arch): (arch,) for arch in ARCHITECTURES} | {SEVERAL: ARCHITECTURES}


class Variant(NamedTuple):
    """One repository of a lane or a recipe: a product, and the flags that add compiles."""

    suffix: str  # Of the repository's name.
    product: str  # The name of a method of `Graph`.
    extensions: bool
    ptx: bool


class Subject(NamedTuple):
    """A lane or a recipe, as a workspace declares it."""

    prefix: str  # Of its repositories' names.
    name: str
    base: str  # The image that its images are built on.
    patches: str = ""  # The folder of the series, if that is not the lane's own.


def write_repository(
    *,
    subjects: Sequence[str],
    cpu: str,
    variants: Sequence[str],
    extra_archs: Sequence[str] = (),
    rules: str,
    out: Path,
) -> None:
    """Write the last of the `variants` for the last of the `subjects`. Each of those is JSON.

    A step that an earlier variant has too, or an earlier subject of the same lane, is taken from
    there, so Bazel runs it once for all. The working folder is the workspace. This prints, as JSON,
    the files that Bazel must watch beyond the lane's own.
    """
    specs = _specs_of_one_lane([Subject(**json.loads(text)) for text in subjects], cpu)
    wanted = [Variant(**json.loads(text)) for text in variants]
    *earlier, (own, variant) = itertools.product(specs, wanted)
    with local_runner() as runner:

        @functools.cache
        def graph(subject: Subject, compiling: CompileOptions) -> Graph:
            spec = specs[subject]._replace(compiling=compiling)
            assert spec.patches
            given = spec, read_series_if_any(spec.patches), spec.patches
            all_series = [own_series(*given)] if variant.product == "wheel" else series_of(*given)
            return Graph(all_series, runner, subject.base or None)

        def products(subject: Subject, each: Variant) -> dict[str, Step]:
            make = getattr(graph(subject, CompileOptions(each.extensions, each.ptx)), each.product)
            lenient = functools.partial(_or_refusal, make, each.product)
            for_usual = make if specs[subject].target.archs == ARCHITECTURES else lenient
            usual = {name: for_usual(archs) for name, archs in _CHOICES.items()}
            return usual | {name: lenient(parse_archs(name)) for name in extra_archs}

        roots, owners = products(own, variant), dict[str, str]()
        for subject, each in earlier:
            with suppress(InputError):  # A lane may lack a product, and still have a later one.
                _claim(products(subject, each).values(), subject.prefix + each.suffix, owners)
    file = BuildFile(repository := own.prefix + variant.suffix, out, owners, rules)
    for step in _claim(roots.values(), repository, owners):
        file.add_step(step)
    for name, step in roots.items():
        file.add_alias(name, step)
    file.write()
    watched = _base_files(own.base, max(str(s.arguments.get("base", "")) for s in roots.values()))
    if variant.product in ("image", "comparison", "variables"):  # All take the image's variables.
        watched += _image_files(specs[own])
    print(json.dumps(watched))


def _or_refusal(make: Callable[[Archs], Step], product: str, archs: Archs) -> Step:
    """Return a product's step, or else one that fails, so that the other architectures build."""
    try:
        return make(archs)
    except InputError as error:
        name = step_name("lane", archs, f"{product}.refusal")
        arguments: dict[str, Argument] = {"message": str(error), "target": Target(archs=archs)}
        return Step(name, "prebuilt.listing.refuse", arguments, f"Checking the {product}")


def _specs_of_one_lane(subjects: Sequence[Subject], cpu: str) -> dict[Subject, Spec]:
    """Read the subjects that have the last one's lane. A recipe with no base gets its lane's."""
    last, specs = _read_spec(subjects[-1], cpu), {}
    for subject in subjects[:-1]:
        with suppress(InputError):  # Its own repositories report that.
            if (spec := _read_spec(subject, cpu)).lane == last.lane:
                specs[subject] = spec
    base = next((subject.base for subject, spec in specs.items() if not spec.recipe), "")
    specs[subjects[-1]] = last
    return {subject._replace(base=subject.base or base): spec for subject, spec in specs.items()}


def _read_spec(subject: Subject, cpu: str) -> Spec:
    path = recipe_files().get(subject.name)
    recipe = find(subject.name)[1] if path and not path.is_absolute() else None
    lock = _read_lock(recipe.lane if recipe else subject.name, cpu)
    patches = Path(subject.patches or lock.patches)
    return Spec(lock.release, lock.target, lock, patches, recipe=recipe)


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


def _image_files(spec: Spec) -> list[str]:
    """List what declares the image, and the files and folders that go into it."""
    assert spec.lane
    settings = [spec.lane.image(), *([spec.recipe.image] if spec.recipe else [])]
    sources = (file.source for each in settings for file in each.files.values())
    paths = [
        settings_path(spec.lane.root, spec.lane.name),
        *(s for s in sources if isinstance(s, Path)),
    ]
    owner = system_packages.declared(spec.lane, spec.recipe)[0]
    paths.append(system_packages.lock_path(owner.root, owner.name, spec.target.cpu))
    return [str(path.absolute()) for path in paths]


def _base_files(given: str, opened: str) -> list[str]:
    """List the files whose change means another base image, and refuse a tag, which can move."""
    if os.path.isabs(opened):
        path = Path(opened if os.path.exists(opened) else opened.rpartition(":")[0])
        return [str(path / "index.json" if path.is_dir() else path)]
    if given and "@sha256:" not in given:
        raise InputError(f'the tag {given} can move. Give engine_lane `base = "{opened}"`.')
    return []
