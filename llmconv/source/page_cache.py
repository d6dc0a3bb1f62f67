"""Keeps a source and an artifact that are too large for memory from filling the page cache.

Evicting finished tensors lets the kernel reuse the same pages. On a virtual machine, the first use of a page can cost
more time than hashing it.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from math import inf
from pathlib import Path
from typing import Protocol

import psutil

from llmconv.source.checkpoint import Checkpoint
from llmconv.source.digests import Hasher, hasher
from llmconv.source.weights.tensors import StoredTensor

COPIES_TO_CACHE_OUTPUT = 4  # with less memory than this many sources, the writer bypasses the page cache
COPIES_IN_CHECKS = 2.5  # the source, the artifact, and room for the checks to work in
LAYERS_KEPT = 2  # since each rank may read a layer's tensors again
SWEEPS = 16  # per LAYERS_KEPT layers. A sweep per tensor is too slow: MoE models have tens of thousands of tensors

FileOffset = tuple[Path, int]  # a file and an offset, since the experts of a stacked tensor share its key


class Reader(Protocol):
    """A checkpoint or an artifact, which calls `on_read` with each tensor that it reads."""

    on_read: Callable[[StoredTensor], None] | None


def is_too_large_to_cache(checkpoint: Checkpoint, copies: float = COPIES_TO_CACHE_OUTPUT) -> bool:
    """Returns whether this many copies of a source would exceed the free memory. Always False outside Linux."""
    return sys.platform == "linux" and copies * _count_bytes(checkpoint) > psutil.virtual_memory().available


def evict_while_writing(checkpoint: Checkpoint, will_be_checked: bool) -> AbstractContextManager[None]:
    """Evicts a large source's tensors from the page cache once they have been read and hashed, inside the block."""
    is_crowded = is_too_large_to_cache(checkpoint, COPIES_IN_CHECKS if will_be_checked else COPIES_TO_CACHE_OUTPUT)
    return _evict_after_reading([checkpoint], checkpoint, paces_hasher=True) if is_crowded else nullcontext()


def evict_while_checking(checkpoint: Checkpoint, artifact: Reader) -> AbstractContextManager[None]:
    """Evicts finished tensors inside the block, if the source and the artifact do not both fit in memory."""
    if not is_too_large_to_cache(checkpoint, COPIES_IN_CHECKS):
        return nullcontext()
    return _evict_after_reading([checkpoint, checkpoint.reference, artifact], checkpoint, paces_hasher=False)


@contextmanager
def _evict_after_reading(readers: list[Reader], checkpoint: Checkpoint, paces_hasher: bool) -> Iterator[None]:
    layers = getattr(checkpoint.text_config, "num_hidden_layers", None) or 1
    kept_bytes = LAYERS_KEPT * _count_bytes(checkpoint) // layers
    with hasher() as source_hasher:
        for reader in readers:
            reader.on_read = _ReadTracker(source_hasher, kept_bytes, paces_hasher).record_read
        try:
            yield
        finally:
            source_hasher.allowance = inf
            for reader in readers:
                reader.on_read = None


def _count_bytes(checkpoint: Checkpoint) -> int:
    return sum(checkpoint.identity.files.values())


class _ReadTracker:
    """Tracks the tensors that have been read, and evicts all but the latest `kept_bytes` from the page cache.

    With `paces_hasher`, the hasher may run only up to `kept_bytes` ahead of the reader.
    """

    def __init__(self, source_hasher: Hasher, kept_bytes: int, paces_hasher: bool) -> None:
        self._paces_hasher = paces_hasher
        self._hasher, self._kept_bytes, self._lock = source_hasher, kept_bytes, threading.Lock()
        self._cached: dict[FileOffset, StoredTensor] = {}  # ordered from least to most recently read
        self._seen: set[FileOffset] = set()
        self._read_bytes = 0  # with each tensor counted once
        self._added_bytes = 0  # to `_cached`, since the last sweep

    def record_read(self, latest: StoredTensor) -> None:
        location = latest.path, latest.layout.start
        with self._lock:
            if location not in self._cached:
                self._added_bytes += latest.layout.nbytes
            self._cached[location] = self._cached.pop(location, latest)  # moves the entry to the end
            if location not in self._seen:
                self._read_bytes += latest.layout.nbytes
            self._seen.add(location)
            if self._paces_hasher:
                self._hasher.allowance = self._read_bytes + self._kept_bytes
            if self._added_bytes > self._kept_bytes // SWEEPS:
                self._sweep()

    def _sweep(self) -> None:
        """Evicts the tensors that have been hashed and are not among the latest `kept_bytes` that were read."""
        self._added_bytes = later_bytes = 0
        for (path, start), stored in reversed([*self._cached.items()]):
            length = stored.layout.nbytes
            # To the kernel, a length of zero would mean the rest of the file.
            if length and later_bytes >= self._kept_bytes and not self._hasher.has_yet_to_read(path, start + length):
                with suppress(OSError), path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)
                del self._cached[path, start]
            later_bytes += length
