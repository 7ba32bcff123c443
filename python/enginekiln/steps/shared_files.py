"""The steps that give each file of a runtime one owner, so that the order of installing is free.

Where wheels hold different files under one name, all but one of the wheels are copied without them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.target import Target
from enginekiln.wheels.shared_files import is_stray, required_names, rightful_owner
from enginekiln.wheels.wheel import Wheel, rewrite

DROPPED = "dropped.json"


def _installed_paths(wheel: Wheel) -> Iterator[tuple[str, str]]:
    """Yield each member's path relative to site-packages, and its name in the wheel."""
    for name in wheel.names:
        path = re.sub(r"^[^/]*\.data/(purelib|platlib)/", "", name)
        yield re.sub(r"^[^/]*\.data/(?=data/|scripts/)", "../", path), name


def _owner(
    wheels: Mapping[str, Wheel],
    paths: list[str],
    built: Sequence[str],
    overridden: Sequence[str],
    target: Target,
) -> str:
    """Choose the package whose copies of some differing files are installed, or refuse."""
    if not (needed := [path for path in paths if not is_stray(path)]):
        return min(wheels, key=lambda name: (name not in built, name))
    lines = {name: each.header_values("METADATA", "Requires-Dist") for name, each in wheels.items()}
    requires = {name: required_names(each) for name, each in lines.items()}
    if owner := rightful_owner(requires, target.backend.package_suffix(target.cuda)):
        return owner
    # A package that the user adds goes on top, as it would with `pip install`.
    if len(chosen := wheels.keys() & set(overridden)) == 1:
        return chosen.pop()
    raise InputError(
        f"{' and '.join(wheels)} install different files under the same names, "
        f"such as {min(needed)}. Remove one with `enginekiln pin LANE LANE --remove NAME`, or name "
        "only the one whose files you want with --with."
    )


def choose_owners(
    *,
    wheels: Sequence[Path],
    built: Sequence[str],
    overridden: Sequence[str] = (),
    target: Target,
    out: Path,
) -> None:
    """Write, as JSON, the members that each package must leave to another.

    `built` names the packages that we build from these wheels, and that keep all their files.
    `overridden` names those that the user has added to the lane.
    """
    dropped: dict[str, list[str]] = defaultdict(list)
    with ExitStack() as stack:
        opened = {Pin.of_wheel(path.name).name: stack.enter_context(Wheel(path)) for path in wheels}
        claims: dict[str, dict[str, str]] = defaultdict(dict)
        for name, wheel in sorted(opened.items()):
            for path, member in _installed_paths(wheel):
                claims[path][name] = member
        shared: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in (path for path, members in claims.items() if len(members) > 1):
            shared[tuple(claims[path])].append(path)

        def differs(path: str) -> bool:
            copies = ((opened[name], member) for name, member in claims[path].items())
            return len({(w.row(member), w.is_executable(member)) for w, member in copies}) > 1

        for names, paths in shared.items():
            if differing := list(filter(differs, paths)):
                rivals = {name: opened[name] for name in names}
                owner = _owner(rivals, differing, built, overridden, target)
            elif not (owner := next((name for name in names if name in built), "")):
                continue  # The copies are the same, and no patch can change one.
            for name in (name for name in names if name != owner):
                if name not in built:
                    dropped[name] += (claims[path][name] for path in paths)
                elif needed := [path for path in differing if not is_stray(path)]:
                    raise InputError(
                        f"the lane builds {name}, but {owner} replaces {len(needed)} of its files, "
                        f"such as {min(needed)}. Patch {owner} instead, or remove one of the two "
                        "with `enginekiln pin LANE LANE --remove NAME`."
                    )
    atomic.write_bytes(out / DROPPED, json.dumps(dropped).encode())


def drop_files(*, wheel: Path, members: Sequence[str], out: Path) -> None:
    """Copy a wheel without some of its members. It keeps its name and version."""
    with Wheel(wheel) as source:
        rewrite(source, dict.fromkeys(members), out / wheel.name)
