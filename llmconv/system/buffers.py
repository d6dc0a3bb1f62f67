"""Reuses the memory of large temporary tensors. Every layer needs the same sizes again.

The C library returns a large block to the kernel as soon as it is freed, and the kernel clears each new page. That can
cost more than filling the tensor.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

import torch
from torch import Tensor

MIN_BYTES = 2**24  # the C library reuses smaller blocks itself
MAX_BYTES = 2**27 + 2**26  # a larger tensor, such as lm_head, is seldom needed twice, and would raise the peak memory

_spare: list[dict[int, list[Tensor]]] = []  # for each open `reuse_buffers` block, the unused buffers of each size


@contextmanager
def reuse_buffers() -> Iterator[None]:
    """Makes `allocate` reuse memory, in all threads, until the block ends."""
    _spare.append(defaultdict(list))
    try:
        yield
    finally:
        _spare.pop().clear()


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns an uninitialized tensor on the CPU. Its memory is reused only after its last view has been dropped."""
    size, pools = prod(shape) * dtype.itemsize, _spare[-1:]
    if not pools or not MIN_BYTES <= size <= MAX_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    unused = pools[0][size]
    try:
        memory = unused.pop()
    except IndexError:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    owner = memory.numpy()  # the result's storage keeps this array alive
    weakref.finalize(owner, unused.append, memory).atexit = False
    return torch.frombuffer(owner, dtype=dtype).view(shape)
