"""Runs the compiler to learn about a source, where a source that does not compile is an answer."""

import re

from enginekiln.base.errors import InputError
from enginekiln.steps.compiler import MACHINE_ADVICE, MACHINE_FAULT, BuildDirectory

# GCC's `file:1:2: error:`, nvcc's `file(1): error:`, and `ptxas error   :`.
_DIAGNOSIS = re.compile(r"(:\d+|\(\d+\)): (fatal |catastrophic )?error\b|ptxas .*\berror +:")


def try_compile(directory: BuildDirectory, source: str, flags: list[str], out: str) -> bool:
    """Compile a source, and return False if the compiler finds an error in it.

    Any other failure, such as a full disk, is raised, so that no cache keeps it as an answer.
    """
    directory = directory._replace(failure="The compiler stopped:", advice=MACHINE_ADVICE)
    try:
        directory.compile(source, flags, out)
    except InputError as error:
        if MACHINE_FAULT.search(str(error)) or not _DIAGNOSIS.search(str(error)):
            raise
        return False
    return True
