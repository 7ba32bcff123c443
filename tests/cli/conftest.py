import pytest
from support.toy import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
