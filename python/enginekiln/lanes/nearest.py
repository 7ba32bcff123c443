"""Finds the release or nightly that a source tree descends from, to take its binaries."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import note, say
from enginekiln.engines import ENGINES, guard
from enginekiln.engines.engine import Engine
from enginekiln.fetch import store
from enginekiln.fetch.history import DEFAULT_BRANCH, History, read_history
from enginekiln.fetch.origins import origin_of
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.transport import TransferError
from enginekiln.lanes.newest import offered_versions
from enginekiln.lanes.versions import commit_of, revision_of, variant_of
from enginekiln.wheels.archive import Archive

_ADVICE = "Name the release or the wheel that it branched from, as in --binaries vllm==0.28.0"


def repository_of(source: Pin) -> str:
    """Return the URL by which git reads the repository of a folder or of a commit."""
    location = str(source.location)
    return Path(location).as_uri() if origin_of(source).is_local else location.rpartition("@")[0]


def history_of(source: Pin) -> tuple[History, str | None]:
    """Read the history of a source tree's repository, and return it with the tree's commit."""
    if origin_of(source).is_local:
        history = read_history(repository_of(source))
        return history, history.refs.get(DEFAULT_BRANCH)
    commit = str(source.location).rpartition("@")[2]
    return read_history(repository_of(source), commit), commit


def nearest_binaries(source: Pin, indexes: Sequence[str]) -> str:
    """Return the SPEC of the release or nightly that is the fewest commits from a source tree."""
    engine = _engine_in(source)
    try:
        history, commit = history_of(source)
    except TransferError as error:
        raise UsageError(f"the source tree has no history: {error}\n{_ADVICE}") from None
    main = None
    # A fork seldom has upstream's recent tags.
    if engine.repository:
        try:
            upstream = read_history(engine.repository)
            history, main = history.combined_with(upstream), upstream.refs.get(DEFAULT_BRANCH)
        except TransferError as error:
            note(f"only the source tree's own tags count, as upstream's cannot be read: {error}")
    offered = offered_versions(pip_client().including(indexes), engine.name, ())
    if not (distances := dict(_distances(history, commit, main, offered))):
        raise InputError(
            f"the source tree descends from no release or nightly of {engine.name} on the indexes. "
            f"{_ADVICE}, or give --index one with nightlies."
        )
    # Of several builds of one commit, the plain one is for pip's own torch.
    version = max(distances, key=lambda v: (-distances[v], not variant_of(v), v))
    spec = f"{engine.name}=={version if commit_of(version) else version.public}"
    count = distances[version]
    say(f"Taking the binaries of {spec}, which is {count} commit{'s' * (count != 1)} away")
    return spec


def _engine_in(source: Pin) -> Engine:
    """Tell which package a source tree is of. An engine comes before a companion in its tree."""
    with Archive(store.fetch(source)) as tree:
        for engine in sorted(ENGINES.values(), key=lambda engine: not engine.serves):
            if engine.repository_path(guard.init_path(engine)) in tree:
                return engine
    raise UsageError(f"the source tree is of no engine that enginekiln knows. {_ADVICE}")


def _distances(
    history: History, commit: str | None, main: str | None, versions: Iterable[Version]
) -> Iterator[tuple[Version, int]]:
    """Yield the versions that a commit descends from, and the commits that only one of them has.

    Releases are tagged on branches of their own, so one counts if its branch left upstream's
    `main` at an ancestor of the commit.
    """
    own = history.ancestors(commit)
    later = (history.ancestors(main) or history.commits.keys()) - own
    for version in versions:
        theirs = history.ancestors(history.find(revision_of(version)))
        if theirs & own and theirs.isdisjoint(later):
            yield version, len(theirs ^ own)
