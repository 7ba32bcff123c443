import pytest
from support.installed import Installed


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Bazel's sandbox has no network."""
    return Installed(tmp_path_factory.mktemp("lane"))
