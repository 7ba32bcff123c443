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
def docker(importer, capsys):
    from support.dockerfiles import Dockerfiles

    return Dockerfiles(importer, capsys)
