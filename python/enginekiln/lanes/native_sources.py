"""Pins the C++ and CUDA sources that a patch changes, where a base comes without them."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.version import Version

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.engines import engine_named
from enginekiln.engines.engine import Engine, Role, is_cmake_source
from enginekiln.engines.external import External, external_of
from enginekiln.engines.source import File
from enginekiln.fetch import store
from enginekiln.fetch.origins import origins
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.omissions import omissions_of
from enginekiln.lanes.releases import base_wheel, find_release, open_release
from enginekiln.lanes.specs import Spec, pin_at
from enginekiln.lanes.vendors import backend_of_spec
from enginekiln.lanes.version_commit import differences, find_commit
from enginekiln.lanes.versions import commit_of, doubt_about_sources, variant_of
from enginekiln.patches.series import Patch, read_series_if_any
from enginekiln.wheels.archive import Archive
from enginekiln.wheels.wheel import Wheel

# GitHub's archive of a commit or a tag. A variable in the host's place is for a mirror.
_ARCHIVE = re.compile(r'\bURL\s+"?https://(?:github\.com|\$\{\w+\})/(\S+)/archive/(\S+)\.tar\.gz')


def changed_paths(patches: Iterable[Patch]) -> set[str]:
    return {path for patch in patches for path in patch.diff.paths}


def with_sources(spec: Spec, paths: Collection[str], had_sources: bool = False) -> Spec:
    """Add to a base the sources that changes to these files need, unless it has them.

    If the patches come from a base that `had_sources`, git can rebase their hunks for tests and
    docs only onto a nightly that has those files too.
    """
    release, engine = spec.release, engine_named(spec.release.wheel.name)
    if not (engine and engine.compiles):
        return spec
    is_nightly = bool(commit_of(Version(release.wheel.version)))
    paths = list(map(engine.tree_path, paths))

    def needs_sources(path: str) -> bool:
        role = engine.role(path)
        is_read = role is not Role.SHIPPED if had_sources else role is Role.REQUIREMENTS
        return _is_compiled(engine, path) or (is_nightly and is_read)

    path = "" if release.sdist else min(filter(needs_sources, paths), default="")
    if not (path or (release.sdist and engine.is_stripped) or any(map(external_of, paths))):
        return spec
    if (backend := backend_of_spec(spec)) and not backend.changes_libraries:
        return spec  # The plan refuses such a patch, with the cause.
    if path:
        try:
            release = release._replace(sdist=_own_sources(spec, engine))
        except InputError as error:
            fix = "name that folder or commit as the base, and this one as its --binaries"
            if engine.folders:
                fix = "build a wheel with upstream's tools, and give it to `enginekiln pin --with`"
            raise InputError(
                f"a change to {path} needs the sources of {release}, and {error}\n"
                f"If you have them, {fix}."
            ) from None
    pinned = {pin.name for pin in release.externals}
    for external in (each for each in engine.externals if each.name not in pinned):
        # A library that is compiled whole needs every repository, whichever one a patch changes.
        if (release.sdist and engine.is_stripped) or external in map(external_of, paths):
            release = release._replace(externals=release.externals + _pins_of(external, release))
    return spec._replace(release=release)


def with_all_sources(spec: Spec) -> Spec:
    """Add to a base its own native sources, and those of each repository that its build names."""
    spec = with_sources(spec, ["CMakeLists.txt"])
    with open_release(spec.release) as tree:
        paths = [each.folder for each in tree.engine.externals if tree.get(each.declared_in)]
    return with_sources(spec, paths)


def with_companion_sources(locks: Sequence[Lane]) -> list[Lane]:
    """Add to a lane's locks the sources that the series of its runtime packages need."""
    locks = list(locks)
    for name in locks[0].patched_companions:
        for at in (at for at, lock in enumerate(locks) if lock.pin_of(name) and engine_named(name)):
            lock = locks[at]
            paths = changed_paths(read_series_if_any(lock.companion(name).patches))
            release = with_sources(Spec(lock.release_of(name), lock.target), paths).release
            locks = [each.with_sources_of(release) for each in locks]
    return locks


def require_no_native_patch(release: Release, paths: Iterable[str]) -> None:
    """Refuse to compile an image's own copy of a companion, as it may be from any sources."""
    engine = engine_named(name := release.wheel.name)
    if engine and engine.compiles and any(_is_compiled(engine, engine.tree_path(p)) for p in paths):
        raise InputError(
            f"the series of {name} changes its C++ or CUDA, and the sources of the image's own "
            f"copy are unknown. Replace it: `enginekiln pin LANE LANE --with {name}==VERSION`."
        )


def _is_compiled(engine: Engine, path: str) -> bool:
    return engine.role(path) is Role.NATIVE and is_cmake_source(path)


def _version_commit(release: Release, engine: Engine) -> Pin:
    """Pin the commit that gave a package its version, provided that the wheel agrees with it."""
    wheel = release.wheel
    if wheel.origin or not re.fullmatch(r"(cu\d+)?", variant_of(Version(wheel.version))):
        raise InputError("they are unknown: it is not upstream's release from a package index.")
    with Wheel(base_wheel(release)) as files:
        found = _pin_commit(engine.repository, commit := find_commit(engine, files))
        with Archive(store.fetch(found)) as tree:
            if difference := next(differences(engine, files, tree), ""):
                raise InputError(
                    f"they are unknown: the commit {commit[:12]} has its version, but {difference}."
                )
    return found._replace(name=wheel.name, version=wheel.version)


def _own_sources(spec: Spec, engine: Engine) -> Pin:
    """Pin the commit that a wheel was built from or, if that is a release's, its sdist."""
    if engine.folders:
        return _version_commit(spec.release, engine)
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
    declared = re.findall(rf"FetchContent_Declare\(\s*{external.fetched_as}\s([^)]*)", text)
    if not (declared or external.installed_in):
        return ()  # This release does without it.
    if not (origin := _origin_in(" ".join(declared))):
        raise InputError(
            f"{release} names no commit of {external.name} in {external.declared_in}. Remove the "
            f"changes to {external.folder}, or take a later release."
        )
    own = _pin_commit(*origin)._replace(name=external.name)
    with Archive(store.fetch(own)) as archive:
        if not (submodule := omissions_of(archive).get(external.cutlass)):
            return (own,)
        modules = bytes(archive.read(".gitmodules"))
    key = f"submodule.{external.cutlass}.url"
    address = decode(git.output(Path(), "config", "--file=-", key, stdin=modules)).strip()
    return own, _pin_commit(address, submodule.content)._replace(name=external.cutlass_pin)


def _origin_in(declaration: str) -> tuple[str, str] | None:
    """Read a repository's URL and its commit from the arguments of `FetchContent_Declare`."""
    if archive := _ARCHIVE.search(declaration):
        return f"https://github.com/{archive[1]}", archive[2]
    url, commit = (
        re.search(rf'\bGIT_{key}\s+"?([^\s"$)]+)', declaration) for key in ("REPOSITORY", "TAG")
    )
    return (url[1], commit[1]) if url and commit else None


def _commit_in(version_file: File | None) -> str | None:
    """Read the commit from the `_version.py` that setuptools-scm has written."""
    text = decode(version_file.data) if version_file else ""
    found = re.search(r"""\bcommit_id = ['"]g([0-9a-f]{7,40})['"]""", text)
    return found[1] if found else None
