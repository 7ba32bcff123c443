"""Only an error in a source counts as an answer about it. A failing machine stops the build."""

import pytest

from enginekiln.base.errors import InputError
from enginekiln.fetch.toolchains import installed
from enginekiln.steps.compiler import JOB, Job, unpacked_job
from enginekiln.steps.native.trial_compile import try_compile
from enginekiln.wheels.archive import write_files


@pytest.fixture
def attempt(compiler_cache, tmp_path):
    def run(source, text, flags=(), out="out.o"):
        files = {source: text.encode(), JOB: Job(source, "", []).render()}
        write_files(job := tmp_path / "job.zip", files)
        with unpacked_job(job, [], installed("cuda"), installed("gcc")) as (directory, _):
            return try_compile(directory, source, list(flags), out)

    return run


@pytest.mark.parametrize("source", ["a.cpp", "a.cu"])
@pytest.mark.parametrize("text", ["int f() { return absent; }\n", '#include "absent.h"\n'])
def test_an_error_in_the_source_is_an_answer(attempt, source, text):
    assert attempt(source, text) is False


def test_a_full_disk_is_no_answer(attempt):
    assert attempt("a.cpp", "int a;\n", ["-M"]) is True
    with pytest.raises(InputError, match="No space left"):
        attempt("a.cpp", "int a;\n", ["-S"], "/dev/full")


def test_a_killed_compiler_is_no_answer(attempt):
    with pytest.raises(InputError, match="Killed"):
        attempt("a.cpp", "int a;\n", ["-wrapper", "/bin/sh,-c,kill -9 $$"])
