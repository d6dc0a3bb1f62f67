"""What a loaded model runs on."""

from typing import Protocol

import torch
from torch import Tensor

from llmconv.errors import UnsupportedError
from llmconv.policies.spec import Spec


class Engine(Protocol):
    """A whole model with a KV cache."""

    def start(self) -> None:
        """Forgets the cache. The next step is a prompt."""

    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        """f32 logits [rows, new tokens or 1, vocab]. `mask` covers the cached tokens and the new ones."""


class Backend(Protocol):
    """An `Engine` that is told how long a sequence will grow, and may be one of several ranks."""

    spec: Spec
    device: torch.device

    def start(self, length: int) -> None: ...

    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor: ...

    def agree(self, tensor: Tensor) -> Tensor:
        """Rank 0's value of the tensor."""


class CpuBackend:
    """An engine that is driven from one process, with tensors on the CPU. Without `padding`, it refuses padded rows."""

    def __init__(self, engine: Engine, spec: Spec, padding: bool = False, shortest_prompt: int = 1) -> None:
        self._padding, self._shortest_prompt = padding, shortest_prompt
        self._engine, self.spec, self.device = engine, spec, torch.device("cpu")

    def start(self, length: int) -> None:
        self._engine.start()

    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        if not self._padding and not mask.all():
            message = "The runtime ignores padding for this artifact, as its README says. Pass unpadded rows."
            raise UnsupportedError("padding-ignored", message)
        if mask.shape[1] < self._shortest_prompt:
            message = f"The runtime goes wrong on a prompt of under {self._shortest_prompt} tokens. Give a longer one."
            raise UnsupportedError("prompt-too-short", message)
        return self._engine.step(ids.cpu(), mask.cpu(), last_only)

    def agree(self, tensor: Tensor) -> Tensor:
        return tensor
