"""Opens a stream that may be compressed with gzip, bzip2 or zstd, by its first bytes."""

import bz2
import gzip
import os
import shutil
import subprocess
import tarfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from enginekiln.fetch.toolchains import installed

# Bazel's actions name the pinned zstd here. Python has none before 3.14.
PROGRAM_VARIABLE = "ENGINEKILN_ZSTD"
_GZIP, _BZIP2, _ZSTD = b"\x1f\x8b", b"BZh", b"\x28\xb5\x2f\xfd"
DAMAGE = (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error)


@contextmanager
def decompressed(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    start = stream.read(len(_ZSTD))
    stream.seek(0)
    if start.startswith((_GZIP, _BZIP2)):
        with (gzip.open if start.startswith(_GZIP) else bz2.open)(stream, "rb") as opened:
            yield cast(IO[bytes], opened)
    elif start == _ZSTD:
        program = os.environ.get(PROGRAM_VARIABLE) or installed("zstd") / "bin/zstd"
        pipe, silent = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen([program, "-dc"], stdin=pipe, stdout=pipe, stderr=silent) as zstd:
            assert zstd.stdout
            feeding = threading.Thread(target=_feed, args=(stream, zstd.stdin))
            feeding.start()
            try:
                yield zstd.stdout
                while zstd.stdout.read(1 << 20):
                    pass
            finally:
                zstd.stdout.close()
                feeding.join()
        if zstd.returncode:
            raise EOFError("its zstd stream is damaged")
    else:
        yield stream


def _feed(stream: IO[bytes], pipe: IO[bytes]) -> None:
    with suppress(BrokenPipeError), pipe:
        shutil.copyfileobj(stream, pipe)
