"""Where a weight file's bytes go: into its digest, and to the disk."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmconv.release.manifest import FileDigest

BLOCK_BYTES = 2**20  # hashed and then written, while it is in the CPU's cache
START_BYTES = 8 * 2**20  # written before the disk is told to start on them
WAIT_BYTES = 64 * 2**20  # written before the disk is waited for


class Sink:
    """A new file, hashed as it is written. Unless it is to stay `cached`, it leaves the page cache as it goes."""

    def __init__(self, path: Path, cached: bool = True) -> None:
        self._path, self._cached, self._hash = path, cached, hashlib.sha256()
        self._size = self._started = self._waited = 0
        self.failure: OSError | None = None  # kept, since torch.save raises an error of its own in its place
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The file holds a descriptor only inside this block, which may be entered again to append."""
        with self._path.open("ab") as self._file:
            yield

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), BLOCK_BYTES):
                block = view[start : start + BLOCK_BYTES]
                self._hash.update(block)
                self._size += self._file.write(block)
                if self._size - self._started >= START_BYTES:
                    self._release(wait=self._size - self._waited >= WAIT_BYTES)
        except OSError as error:
            self.failure = error
            raise
        return len(view)

    def flush(self) -> None:
        """torch.save needs this of a file. Staging flushes every file before it publishes."""

    def finish(self) -> FileDigest:
        """The digest of all that was written."""
        if self._size - self._waited >= START_BYTES:
            with self.opened():
                self._release(wait=True)
        return FileDigest(sha256=self._hash.hexdigest(), size=self._size)

    def _release(self, wait: bool) -> None:
        """On this advice, Linux starts writing the pages that are dirty, and drops those that are not."""
        if self._cached:
            return
        if wait:
            os.fdatasync(self._file.fileno())
            self._waited = self._size
        with suppress(OSError):  # a file system may refuse the advice, which loses no byte
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._started = self._size
