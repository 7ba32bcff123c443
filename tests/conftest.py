import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

if scratch := os.environ.get("TEST_TMPDIR"):
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = scratch
    os.environ["PYTEST_DEBUG_TEMPROOT"] = scratch


@pytest.fixture
def project(tmp_path):
    from support.toy import Project

    return Project(tmp_path)


@pytest.fixture(scope="session")
def image_cache(tmp_path_factory):
    """One for all tests, as an image's Python takes a while to pack."""
    from support import images

    images.seed(cache := tmp_path_factory.mktemp("cache"))
    return cache


@pytest.fixture
def tools(project, image_cache, monkeypatch):
    from support import images

    project.environment["ENGINEKILN_CACHE"] = str(image_cache)
    monkeypatch.setenv("ENGINEKILN_CACHE", str(image_cache))
    return images.Tools()


@pytest.fixture
def registry(project, tools):
    started = tools.registry(project.root / "registry.log")
    yield started
    started.stop()


@pytest.fixture
def importer(project, monkeypatch, capsys):
    from support.imports import Importer

    return Importer(project, monkeypatch, capsys)


@pytest.fixture
def site(monkeypatch, tmp_path):
    from support.sites import sites

    yield from sites(monkeypatch, tmp_path)


@pytest.fixture
def server(project):
    from support.file_server import FileServer

    served = FileServer(project.root / "served")
    project.environment |= {"PIP_RETRIES": "0", "GIT_TERMINAL_PROMPT": "0"}
    yield served
    served.stop()


@pytest.fixture
def command(importer, capsys):
    """Runs a command in the test's own process, which is quicker. Gives all that it says."""
    from enginekiln.cli import main
    from enginekiln.fetch.history import read_history
    from enginekiln.fetch.origins.image import open_filesystem

    def run(*words, expect=0):
        # A real command has a process of its own, and so remembers nothing of the one before.
        read_history.cache_clear()
        open_filesystem.cache_clear()
        code = main(list(map(str, words)))
        said = "".join(capsys.readouterr())
        assert code == expect, said
        return said

    return run


@pytest.fixture
def forge(project):
    from support.forge import Forge

    served = Forge(project)
    yield served
    served.stop()


@pytest.fixture
def docker(importer, capsys):
    from support.dockerfiles import Dockerfiles

    return Dockerfiles(importer, capsys)
