"""What the two emulators have in common. Each runs one stage at a time, so that no step holds the whole model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmconv.dtypes import TORCH_DTYPES
from llmconv.runtimes.arithmetic import Arithmetic
from llmconv.runtimes.attention import Cache, ScoreRange, Step
from llmconv.runtimes.files import ArtifactFiles

Weights = dict[str, Tensor]


@dataclass
class LayerState:
    """One layer's memory of one sequence, and what the checks want to know about its passage."""

    caches: dict[int, Cache] = field(default_factory=dict)  # by rank
    scores: ScoreRange | None = None  # filled in if it is given


@dataclass(frozen=True)
class Trace:
    """Each is [rows, tokens, channels]."""

    keys: Tensor  # all key-value heads
    context: Tensor  # all heads, before the output projection
    attention: Tensor  # after it, with its bias
    output: Tensor
    routing_margin: Tensor | None = None  # [rows, tokens]: between the last expert chosen and the first passed over


class Emulator(ABC):
    mask_fill: float  # the score of a masked slot, which no runtime sets to minus infinity
    half_scores = True  # attention scores are stored at the artifact's dtype
    fixed_eps = False  # the norm epsilon is the runtime's own, whatever the config says

    def __init__(self, files: ArtifactFiles, device: torch.device) -> None:
        self.files, self.device = files, device
        self.spec, self.options = files.spec, files.options

    def arithmetic(self) -> Arithmetic:
        """The runtime's own."""
        return Arithmetic(TORCH_DTYPES[self.options.dtype])

    def load_ends(self, stage: str) -> Weights:
        """The roles of the embedding or the head. The two large matrices stay in their stored dtype."""
        ends = self._read_ends(stage)
        large = ("embed.weight", "head.weight")
        return {role: t.to(self.device) if role in large else self._f32(t) for role, t in ends.items()}

    @abstractmethod
    def _read_ends(self, stage: str) -> Weights: ...

    @abstractmethod
    def load_layer(self, index: int) -> Any: ...

    @abstractmethod
    def embed(self, ends: Weights, ids: Tensor, positions: Tensor, math: Arithmetic) -> Tensor: ...

    @abstractmethod
    def layer(
        self,
        weights: Any,
        index: int,
        hidden: Tensor,
        step: Step,
        math: Arithmetic,
        state: LayerState,
        attention: Tensor | None = None,
    ) -> Trace:
        """Where `attention` is given, the rest of the layer goes on from it in place of its own result."""

    @abstractmethod
    def logits(self, ends: Weights, hidden: Tensor, math: Arithmetic) -> Tensor: ...

    def _f32(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).float()

    def _heads(self, values: Tensor) -> Tensor:
        """From [rows, tokens, channels] to [rows, heads, tokens, head_dim]."""
        return values.unflatten(-1, (-1, self.spec.head_dim)).transpose(1, 2)

    @staticmethod
    def _merged(heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2)
