import pytest
from support import images
from support.toy_extension import Upstream


@pytest.fixture(scope="session")
def compiler_cache(tmp_path_factory):
    """One for all tests, as the compilers take a while to unpack."""
    cache = tmp_path_factory.mktemp("cache")
    images.seed(cache, images.COMPILERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINEKILN_CACHE", str(cache))
        yield cache


@pytest.fixture(scope="session")
def upstream(compiler_cache, tmp_path_factory):
    return Upstream(tmp_path_factory.mktemp("upstream"))


@pytest.fixture
def release(project, compiler_cache, upstream):
    project.environment["ENGINEKILN_CACHE"] = str(compiler_cache)
    upstream.publish(project)
    return project


@pytest.fixture
def run(release, command, compiler_cache, monkeypatch):
    monkeypatch.setenv("ENGINEKILN_CACHE", str(compiler_cache))
    return command
