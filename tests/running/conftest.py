import pytest
from support import images, served


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """One for all tests, as the pinned Python and compilers take a while to unpack."""
    images.seed(
        folder := tmp_path_factory.mktemp("cache"),
        ("bootstrap", "image", "image_tools", "upstream_tests"),
    )
    return folder


@pytest.fixture
def machine(project, cache):
    served.publish_vllm(project.index)
    found = served.Machine(project, cache)
    yield found
    served.wait_for(lambda: not found.survivors, 10, lambda: found.survivors)
