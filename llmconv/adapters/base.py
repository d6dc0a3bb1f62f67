"""The base without its fine-tune, for measuring how far an adapter moves it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llmconv.source.checkpoint import Checkpoint
from llmconv.source.tensors import StoredTensor


@dataclass(frozen=True)
class _Resized(StoredTensor):
    """An adapter's table with the base's rows put back. Those of new tokens stay, since the base has none."""

    base: StoredTensor

    def read(self) -> Tensor:
        table = super().read().to(torch.promote_types(self.dtype, self.base.dtype))
        rows = min(self.shape[0], self.base.shape[0])
        table[:rows] = self.base.read()[:rows]
        return table


def base_of(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with the same config and shapes, and the base's own values wherever it has any."""
    tensors = dict(checkpoint.tensors)
    for key, own in checkpoint.adapter.displaced.items() if checkpoint.adapter else ():
        tensors[key] = own if own.shape == tensors[key].shape else _Resized(**vars(tensors[key]), base=own)
    return replace(checkpoint, tensors=tensors, adapter=None, _finite=set())
