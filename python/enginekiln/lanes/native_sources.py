"""Pins the C++ and CUDA sources that a patch changes, where a base comes without them."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from packaging.version import Version

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.engines import engine_named
from enginekiln.engines.engine import Engine, Role, is_cmake_source
from enginekiln.engines.external import EXTERNALS, External, external_of
from enginekiln.engines.source import File
from enginekiln.fetch import store
from enginekiln.fetch.origins import origins
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import backend_named_in
from enginekiln.lanes.lane import Release
from enginekiln.lanes.omissions import omissions_of
from enginekiln.lanes.releases import find_release, open_release
from enginekiln.lanes.specs import Spec, pin_at
from enginekiln.lanes.versions import commit_of, doubt_about_sources, variant_of
from enginekiln.patches.series import Patch
from enginekiln.wheels.archive import Archive


def changed_paths(patches: Iterable[Patch]) -> set[str]:
    return {path for patch in patches for path in patch.diff.paths}


def with_sources(spec: Spec, paths: Collection[str], had_sources: bool = False) -> Spec:
    """Add to a base the sources that changes to these files need, unless it has them.

    If the patches come from a base that `had_sources`, git can rebase their hunks for tests and
    docs only onto a nightly that has those files too.
    """
    release, engine = spec.release, engine_named(spec.release.wheel.name)
    backend = backend_named_in(release.wheel.version) or spec.target.backend
    if not (engine and engine.compiles and backend.changes_libraries):
        return spec
    is_nightly = bool(commit_of(Version(release.wheel.version)))

    def needs_sources(path: str) -> bool:
        role = engine.role(path)
        is_compiled = role is Role.NATIVE and is_cmake_source(path)
        is_read = role is not Role.SHIPPED if had_sources else role is Role.REQUIREMENTS
        return is_compiled or (is_nightly and is_read)

    if not release.sdist and (path := min(filter(needs_sources, paths), default="")):
        try:
            release = release._replace(sdist=_own_sources(spec, engine))
        except InputError as error:
            raise InputError(
                f"a change to {path} needs the sources of {release}, and {error}\nIf you have "
                "them, name that folder or commit as the base, and this one as its --binaries."
            ) from None
    pinned = {pin.name for pin in release.externals}
    for external in EXTERNALS:
        if external.name not in pinned and external in map(external_of, paths):
            release = release._replace(externals=release.externals + _pins_of(external, release))
    return spec._replace(release=release)


def with_all_sources(spec: Spec) -> Spec:
    """Add to a base its own native sources, and those of each repository that its build names."""
    spec = with_sources(spec, ["CMakeLists.txt"])
    with open_release(spec.release) as tree:
        paths = [each.build_file for each in EXTERNALS if tree.get(each.declared_in)]
    return with_sources(spec, paths)


def _own_sources(spec: Spec, engine: Engine) -> Pin:
    """Pin the commit that a wheel was built from or, if that is a release's, its sdist."""
    wheel, version_file = spec.release.wheel, f"{engine.package}/_version.py"
    if doubt := doubt_about_sources(wheel.version):
        raise InputError(f"they are unknown: {doubt}.")
    version = Version(wheel.version)
    if not (commit := commit_of(version)):
        with open_release(spec.release) as tree:
            commit = _commit_in(tree.get(version_file))
        # Anyone can give a build a release's number, so the commits must agree.
        if re.fullmatch(r"(cu\d+)?", variant_of(version)):
            with suppress(InputError):
                release = find_release(wheel.name, version.public, spec.target, spec.indexes)
                with open_release(release) as tree:
                    if release.sdist and _commit_in(tree.get(version_file)) == commit:
                        return release.sdist
    if not commit:
        raise InputError("they are unknown: it names no commit, and no release with an sdist.")
    try:
        found = _pin_commit(engine.repository, commit)
    except InputError as error:
        raise InputError(f"its commit cannot be fetched: {error}") from None
    return found._replace(name=wheel.name, version=wheel.version)


def _pin_commit(url: str, commit: str) -> Pin:
    return pin_at(origins()["git"], f"{url}@{commit}")


def _pins_of(external: External, release: Release) -> tuple[Pin, ...]:
    """Pin another repository at the commit that the engine names, and its CUTLASS."""
    with open_release(release) as tree:
        file = tree.compiled_from.get(external.declared_in, tree.get(external.declared_in))
    text = re.sub("#.*", "", decode(file.data) if file else "")
    url, commit = (
        re.search(rf'\bGIT_{key}\s+"?([^\s"$)]+)', text) for key in ("REPOSITORY", "TAG")
    )
    if not (url and commit):
        raise InputError(
            f"{release} names no commit of {external.name} in {external.declared_in}. Remove the "
            f"changes to {external.folder}, or take a later release."
        )
    own = _pin_commit(url[1], commit[1])._replace(name=external.name)
    with Archive(store.fetch(own)) as archive:
        if not (submodule := omissions_of(archive).get(external.cutlass)):
            return (own,)
        modules = bytes(archive.read(".gitmodules"))
    key = f"submodule.{external.cutlass}.url"
    address = decode(git.output(Path(), "config", "--file=-", key, stdin=modules)).strip()
    return own, _pin_commit(address, submodule.content)._replace(name=external.cutlass_pin)


def _commit_in(version_file: File | None) -> str | None:
    """Read the commit from the `_version.py` that setuptools-scm has written."""
    text = decode(version_file.data) if version_file else ""
    found = re.search(r"""\bcommit_id = ['"]g([0-9a-f]{7,40})['"]""", text)
    return found[1] if found else None
