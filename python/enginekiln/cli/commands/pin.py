"""`enginekiln pin`: write a lane's lock for a CPU, or pin the system packages of an image."""

import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.errors import UsageError
from enginekiln.cli import options, output
from enginekiln.lanes import system_packages
from enginekiln.lanes.lane import LANES, later_path, workspace_root
from enginekiln.lanes.overrides import OverrideEdits
from enginekiln.lanes.recipe import find, known_names, recipe_files
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import Target
from enginekiln.pipeline import locking


def configure(parser: ArgumentParser) -> None:
    options.add_lane(parser, "the lane's name, which is also its file's in third_party/lanes")
    text = ". Without it, the system packages of the lane's or the recipe's image are pinned"
    options.add_spec(parser, if_absent=text)
    text = "add or replace a package: a requirement, or a wheel"
    options.add_repeated(parser, "--with", "PACKAGE", text)
    options.add_repeated(parser, "--remove", "NAME", "take a package out of the runtime")
    options.add_repeated(parser, "--reset", "NAME", "undo an earlier --with or --remove")


def run(arguments: Namespace) -> None:
    if not arguments.spec:
        _pin_system_packages(arguments)
        return
    if not re.fullmatch(r"[a-z][a-z0-9_]*", arguments.lane):
        raise UsageError("a lane's name holds lower-case letters, digits and underscores only")
    if (recipe := recipe_files().get(arguments.lane)) and not recipe.is_absolute():
        raise UsageError(f"{recipe} has that name. Name the recipe's lane, or choose another name.")
    path = (workspace_root() or Path()) / LANES / f"{arguments.lane}.json"
    with transaction.changing(path.parent):
        changes = OverrideEdits.parse(vars(arguments)["with"], arguments.remove, arguments.reset)
        spec, target = _spec_and_target(arguments, path)
        spec_for = partial(options.spec_for, arguments)
        locks, changed = locking.pin(path, spec, target, spec_for, changes)
    paths = [lock.path for lock in locks]
    fields = {"path": paths[0], "paths": paths, "release": str(spec.release)}
    details = {"glibc": locks[0].target.glibc, "changes": [item._asdict() for item in changed]}
    output.report(arguments, {**fields, **details}, *paths)


def _pin_system_packages(arguments: Namespace) -> None:
    name, cpu = arguments.lane, options.chosen_target(arguments).cpu
    for_lock = ("with", "remove", "reset", "python", "binaries", "index")
    is_alone = name in known_names() and not any(vars(arguments)[key] for key in for_lock)
    owner, requirements = system_packages.declared(*find(name)) if is_alone else (None, [])
    if not (owner and requirements):
        raise UsageError(
            f"give a SPEC to lock, as in `enginekiln pin {name} vllm==0.28.0`. Without one, pin "
            "takes no option but --cpu, and pins the `packages` that an image declares."
        )
    transaction.write_all(
        writes := system_packages.lock_writes(owner.root, owner.name, requirements, cpu)
    )
    (path,) = writes
    output.report(arguments, {"path": path, "paths": [path]}, path)


def _spec_and_target(arguments: Namespace, path: Path) -> tuple[Spec, Target]:
    """Resolve SPEC, and choose what to lock for. Without --python, a lane keeps its own."""
    target = options.chosen_target(arguments)
    if not arguments.python and (earlier := locking.readable(path)):
        own = locking.readable(later_path(path, target.cpu)) or earlier
        target = target._replace(python=own.python)
    spec = options.spec_for(arguments, target)
    if spec.lane:  # Only a lane can be locked again for another CPU or Python.
        return spec, target._replace(python=arguments.python or spec.target.python)
    options.require_chosen_target(arguments, spec)
    return spec, spec.target
