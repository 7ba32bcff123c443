"""Adds a size limit, and a check of each blob's hash when it is read, to BuildGrid's store."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from buildgrid._protos.build.bazel.remote.execution.v2.remote_execution_pb2 import Digest
from buildgrid.server.cas.storage.disk import DiskStorage
from buildgrid.server.exceptions import FailedPreconditionError, InvalidArgumentError, NotFoundError

_BLOCK = 4096


class BoundedStorage(DiskStorage):
    """Drops the least recently used blobs, and any blob that no longer has its hash.

    A file's modification time records its last use. BuildGrid's SQL index does the same job, but
    takes ten times as long for each of the 40,000 files of a GPU test.
    """

    def __init__(self, path: str, limit: int, last_refusal: Path) -> None:
        super().__init__(path)
        self._limit, self._last_refusal, self._lock = limit, last_refusal, threading.Lock()
        self._used = limit  # So that the first write counts what is there.

    def _reserve(self, size: int) -> None:
        """Make room for a blob of this size, or refuse it if it is over half of the store."""
        if size > self._limit // 2:
            reason = (
                f"a file of {size / 1e6:,.1f} MB is too large for a store of "
                f"{self._limit / 1e6:,.1f} MB. Start the executor with a larger --store."
            )
            with self._lock, suppress(OSError):  # The client gets the reason on a full disk too.
                self._last_refusal.write_text(f"{time.strftime('%Y-%m-%d %H:%M:%S')}: {reason}")
            raise FailedPreconditionError(reason)
        with self._lock:
            if self._used + size > self._limit:
                self._used = self._trim(self._limit * 3 // 4 - size)
            self._used += -(-size // _BLOCK) * _BLOCK

    def _trim(self, target: int) -> int:
        """Remove the oldest blobs until at most `target` bytes are used. Return that count."""
        blobs = []
        for path in Path(self.objects_path).glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                blobs.append((status.st_mtime_ns, status.st_blocks * 512, path))
        used = sum(size for _, size, _ in blobs)
        for _, size, path in sorted(blobs):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    def _is_intact(self, digest: Digest) -> bool:
        """Say whether the blob is there and has its hash. Delete it if it is corrupt."""
        with suppress(FileNotFoundError), open(self._get_object_path(digest), "rb") as blob:
            if hashlib.file_digest(blob, "sha256").hexdigest() == digest.hash:
                return self.has_blob(digest)
            self.delete_blob(digest)
        return False

    def _get_object_path(self, digest: Digest) -> str:
        if not re.fullmatch(r"[0-9a-f]{64}", digest.hash):
            raise InvalidArgumentError(f"{digest.hash!r} is not a SHA-256 digest")
        return super()._get_object_path(digest)

    def has_blob(self, digest: Digest) -> bool:
        try:
            os.utime(self._get_object_path(digest))
        except FileNotFoundError:
            return False
        return True

    def missing_blobs(self, digests: list[Digest]) -> list[Digest]:
        return [digest for digest in digests if not self.has_blob(digest)]

    def get_blob(self, digest: Digest) -> IO[bytes] | None:
        return super().get_blob(digest) if self._is_intact(digest) else None

    def bulk_read_blobs(self, digests: list[Digest]) -> dict[str, bytes]:
        return super().bulk_read_blobs(list(filter(self._is_intact, digests)))

    def stream_read_blob(
        self, digest: Digest, chunk_size: int, offset: int = 0, limit: int = 0
    ) -> Iterator[bytes]:
        if not self._is_intact(digest):
            raise NotFoundError(f"Blob not found: {digest.hash}/{digest.size_bytes}")
        yield from super().stream_read_blob(digest, chunk_size, offset, limit)

    def commit_write(self, digest: Digest, write_session: IO[bytes]) -> None:
        self._reserve(digest.size_bytes)
        super().commit_write(digest, write_session)

    def bulk_update_blobs(self, blobs: list[tuple[Digest, bytes]]) -> list[Any]:
        for digest, _ in blobs:
            self._reserve(digest.size_bytes)
        return super().bulk_update_blobs(blobs)

    def stream_write_blob(self, digest: Digest, chunks: Iterator[bytes]) -> None:
        self._reserve(digest.size_bytes)
        super().stream_write_blob(digest, chunks)
