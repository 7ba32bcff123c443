"""Patches to a small extension for Arm, whose jumps and addresses are its own."""

import pytest
from support.toy_extension import STOCK, Upstream, patch
from support.toy_patches import ALL_OURS, COMPILED_WHOLE, JOINED, REFUSED

from enginekiln.base.folders import cache_folder

BUILD = ("vllm==9.0", "--patches", "patches", "--cpu", "aarch64")


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    return Upstream(tmp_path_factory.mktemp("upstream"), "aarch64")


@pytest.fixture
def release(project, upstream):
    project.environment["ENGINEKILN_CACHE"] = str(cache_folder())
    upstream.publish(project)
    return project


@pytest.mark.parametrize("case", JOINED)
def test_a_patch_is_in_effect_for_every_caller(release, upstream, arm_python, case):
    edits, _, changed = JOINED[case]
    release.write_series(mine=patch(edits))
    assert upstream.results(release.wheel(*BUILD, arch="sm90"), arm_python) == STOCK | changed


@pytest.mark.parametrize("cause", COMPILED_WHOLE)
def test_what_cannot_be_proven_is_compiled_whole(release, upstream, arm_python, cause):
    edits, changed = COMPILED_WHOLE[cause]
    release.write_series(mine=patch(edits))
    wheel = release.wheel(*BUILD, arch="sm90")
    assert upstream.results(wheel, arm_python) == STOCK | ALL_OURS | changed


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_built_is_refused(release, cause):
    release.write_series(mine=patch(REFUSED[cause]))
    assert cause in release.refusal(*BUILD)
