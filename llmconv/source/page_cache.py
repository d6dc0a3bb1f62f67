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


def crowds_memory(checkpoint: Checkpoint) -> bool:
    """Whether a source and a copy of it would take most of the free memory. Only Linux's cache is managed."""
    return sys.platform == "linux" and 4 * sum(checkpoint.identity.files.values()) > psutil.virtual_memory().available


@contextmanager
def read_once(checkpoint: Checkpoint) -> Iterator[None]:
    """Inside the block, a large source's tensors leave the page cache once they have been both read and hashed."""
    layers = getattr(checkpoint.config, "num_hidden_layers", 1)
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
        self._tensors: list[StoredTensor] = []
        self._sizes: dict[str, int] = {}  # of all that were ever read

    def extend(self, latest: StoredTensor) -> None:
        with self._lock:
            self._sizes[latest.key] = latest.layout.nbytes
            self._hasher.allowance = sum(self._sizes.values()) + self._kept
            left, behind = [latest], 0
            for stored in (each for each in reversed(self._tensors) if each is not latest):
                start, length = stored.layout.start, stored.layout.nbytes
                if behind < self._kept or self._hasher.has_yet_to_read(stored.path, start + length):
                    left.append(stored)
                elif length:  # zero would mean the rest of the file
                    with suppress(OSError), stored.path.open("rb") as file:
                        os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)
                behind += length
            self._tensors = left[::-1]
