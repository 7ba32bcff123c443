"""Reads offload bundles. tests/acceptance/test_rocm.py does so for clang's own."""

import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import fatbins, rocm

from enginekiln.base.errors import InputError
from enginekiln.gpu.amd import bundles
from enginekiln.gpu.arch import parse_arch

TARGETS = ["gfx90a:sramecc+:xnack-", "gfx942:xnack+", "gfx1151", "gfx1201", "gfx11-generic"]
FORMS = [None, *((version, method) for version in (1, 2, 3) for method in ("zlib", "zstd"))]
# The largest does not fit into the start of a bundle, which is all that the reader keeps.
CODES = [b"\0", b"CCOB__CLANG_OFFLOAD_BUNDLE__", random.Random(0).randbytes(70_000)]
SOURCES = st.tuples(
    st.lists(st.sampled_from(TARGETS), unique=True), st.sampled_from(FORMS), st.sampled_from(CODES)
)


def written(targets, form, code):
    plain = rocm.bundle(*targets, code=code)
    return rocm.compressed(plain, *form) if form else plain


def targets_in(library):
    return [list(map(str, bundle.images)) for bundle in bundles.bundles(library, "it")]


@given(st.lists(SOURCES, max_size=4), st.sampled_from([0, 1, 4096]))
def test_every_bundle_is_read_as_it_was_written(sources, padding):
    library = rocm.library(*(written(*each) for each in sources), padding=bytes(padding))
    assert targets_in(library) == [targets for targets, _, _ in sources]


@given(SOURCES, st.integers(0, 1 << 20))
def test_a_bundle_that_is_cut_off_is_refused(source, at):
    whole = written(*source)
    with pytest.raises(InputError, match="cannot read the GPU code of it"):
        targets_in(rocm.library(whole[: 1 + at % (len(whole) - 1)]))


@given(SOURCES, st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_damage_gives_no_other_exception(source, at, noise):
    whole = written(*source)
    with suppress(InputError):
        found = targets_in(rocm.library(whole[:at] + noise + whole[at + len(noise) :]))
        assert sum(map(len, found)) <= len(source[0]) + 1


@pytest.mark.parametrize(
    ("target", "runs", "does_not"),
    [
        ("gfx1200", "gfx1200", "gfx1201"),
        ("gfx90a:xnack-", "gfx90a", "gfx908 gfx942"),
        ("gfx9-generic", "gfx900 gfx906 gfx90c", "gfx908 gfx90a gfx942"),
        ("gfx9-4-generic:sramecc+", "gfx942 gfx950", "gfx90a"),
        ("gfx10-3-generic", "gfx1030 gfx1036", "gfx1010 gfx1100"),
        ("gfx11-generic", "gfx1100 gfx1103 gfx1151", "gfx1030 gfx1201"),
        ("gfx12-generic", "gfx1200 gfx1201", "gfx1250"),
        ("amdgcnspirv", "gfx906 gfx1201", ""),
    ],
)
def test_which_gpus_run_a_targets_code(target, runs, does_not):
    (bundle,) = bundles.bundles(rocm.library(rocm.bundle(target)), "it")
    served = [name for name in f"{runs} {does_not}".split() if bundle.serving(parse_arch(name))]
    assert served == runs.split()


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        (rocm.library(b"CCOB\4\0" + bytes(40)), "unknown version 4"),
        (rocm.library(rocm.bundle("sm_90")), "unknown target"),
        (fatbins.with_section(".rocm_kpack_ref", b"archives"), "kpack archives"),
    ],
)
def test_an_unknown_form_is_not_taken_for_no_code(library, cause):
    with pytest.raises(InputError, match=cause):
        targets_in(library)
