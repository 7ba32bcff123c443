"""Reads a stream that may be compressed with gzip or zstd."""

import gzip
import shutil
import subprocess
import tarfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from enginekiln.base.processes import FindProgram

_MAGIC_NUMBERS = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
# What reading a damaged archive can raise.
DAMAGE_ERRORS = (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error)


def compression_of(stream: IO[bytes]) -> str:
    """Return "gzip", "zstd" or "", by the stream's first bytes."""
    start = stream.read(4)
    stream.seek(0)
    return next((name for name, magic in _MAGIC_NUMBERS.items() if start.startswith(magic)), "")


@contextmanager
def decompressed(stream: IO[bytes], find_program: FindProgram) -> Iterator[IO[bytes]]:
    """Yield the stream's decompressed content."""
    if (compression := compression_of(stream)) == "gzip":
        with gzip.open(stream, "rb") as opened:
            yield cast(IO[bytes], opened)
    elif compression == "zstd":
        program = find_program("zstd")  # Python has no zstd before 3.14.
        pipe, silent = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen([program, "-dc"], stdin=pipe, stdout=pipe, stderr=silent) as zstd:
            assert zstd.stdout
            feeding = threading.Thread(target=_feed, args=(stream, zstd.stdin))
            feeding.start()
            try:
                yield zstd.stdout
                while zstd.stdout.read(1 << 20):  # zstd checks the stream only at its end.
                    pass
            finally:
                zstd.stdout.close()
                feeding.join()
        if zstd.returncode:
            raise EOFError("its zstd stream is damaged")
    else:
        yield stream


@contextmanager
def open_tar(stream: IO[bytes], find_program: FindProgram) -> Iterator[tarfile.TarFile]:
    """Open a tar file that may be compressed. Its members must be read in order."""
    with decompressed(stream, find_program) as plain, tarfile.open(fileobj=plain, mode="r|") as tar:
        yield tar


def _feed(stream: IO[bytes], pipe: IO[bytes]) -> None:
    with suppress(BrokenPipeError), pipe:
        shutil.copyfileobj(stream, pipe)
