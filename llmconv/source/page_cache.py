"""Lets a source that is only converted pass through the page cache, and not fill it.

Its pages are then used again and again. On a virtual machine, a page that is used for the first time can cost more
than hashing it.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf

import psutil

from llmconv.source.checkpoint import Checkpoint
from llmconv.source.digests import Hasher, hasher
from llmconv.source.tensors import StoredTensor

LAYERS_KEPT = 2  # since each rank may read a layer's tensors again
SWEEPS = 16  # while so many layers are read, and not one for each tensor: experts come in tens of thousands


def crowds_memory(checkpoint: Checkpoint) -> bool:
    """Whether a source and a copy of it would take most of the free memory. Only Linux's cache is managed."""
    return sys.platform == "linux" and 4 * sum(checkpoint.identity.files.values()) > psutil.virtual_memory().available


@contextmanager
def read_once(checkpoint: Checkpoint) -> Iterator[None]:
    """Inside the block, a large source's tensors leave the page cache once they have been both read and hashed."""
    layers = getattr(checkpoint.config, "num_hidden_layers", None) or 1
    with hasher() as thread:
        trail = _Trail(thread, LAYERS_KEPT * sum(checkpoint.identity.files.values()) // layers)
        checkpoint.on_read = trail.extend if crowds_memory(checkpoint) else None
        try:
            yield
        finally:
            checkpoint.on_read, thread.allowance = None, inf


class _Trail:
    """The tensors that have been read. The latest `kept` bytes stay cached, and the hasher leads by as many."""

    def __init__(self, thread: Hasher, kept: int) -> None:
        self._hasher, self._kept, self._lock = thread, kept, threading.Lock()
        self._cached: dict[str, StoredTensor] = {}  # by key, the latest last
        self._seen: set[str] = set()
        self._read = self._swept = 0  # bytes, with each tensor counted once

    def extend(self, latest: StoredTensor) -> None:
        with self._lock:
            self._cached[latest.key] = self._cached.pop(latest.key, latest)
            self._read += 0 if latest.key in self._seen else latest.layout.nbytes
            self._seen.add(latest.key)
            self._hasher.allowance = self._read + self._kept
            if self._read - self._swept > self._kept // SWEEPS:
                self._sweep()

    def _sweep(self) -> None:
        self._swept, later = self._read, 0
        for key, stored in reversed([*self._cached.items()]):
            start, length = stored.layout.start, stored.layout.nbytes
            # To the kernel, a length of zero would mean the rest of the file.
            if length and later >= self._kept and not self._hasher.has_yet_to_read(stored.path, start + length):
                with suppress(OSError), stored.path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)
                del self._cached[key]
            later += length
