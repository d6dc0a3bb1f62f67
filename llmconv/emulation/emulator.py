"""The base of every emulator. Each runs one stage at a time, so that no step holds the whole model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmconv.dtypes import TORCH_DTYPES
from llmconv.emulation.arithmetic import Arithmetic
from llmconv.emulation.attention import Cache, ScoreRange, Step
from llmconv.emulation.files import ArtifactFiles
from llmconv.emulation.traits import Traits
from llmconv.reference.outputs import LayerOutputs

Weights = dict[str, Tensor]


@dataclass
class LayerState:
    """One layer's memory of one sequence, and the range of its attention scores."""

    caches: dict[int, Cache] = field(default_factory=dict)  # by rank
    scores: ScoreRange | None = None  # filled in if it is given


class Emulator(ABC):
    """Computes what a runtime would from an artifact's files, faults and rounding included."""

    traits: Traits

    def __init__(self, files: ArtifactFiles, device: torch.device) -> None:
        self.files, self.device = files, device
        self.spec, self.options = files.spec, files.options

    def arithmetic(self) -> Arithmetic:
        """The rounding that the runtime does at the artifact's dtype."""
        return Arithmetic(TORCH_DTYPES[self.options.dtype])

    def load_non_layer(self, stage: str) -> Weights:
        """The roles of the embedding or the head. The two large matrices stay in their stored dtype."""
        non_layer = self._read_non_layer(stage)
        large = ("embed.weight", "head.weight")
        return {role: t.to(self.device) if role in large else self._f32(t) for role, t in non_layer.items()}

    @abstractmethod
    def _read_non_layer(self, stage: str) -> Weights: ...

    @abstractmethod
    def load_layer(self, index: int) -> Any:
        """Reads one layer's weights, in whatever form `layer` takes them."""

    @abstractmethod
    def embed(self, non_layer: Weights, ids: Tensor, positions: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Computes the first layer's input."""

    @abstractmethod
    def layer(
        self,
        weights: Any,
        index: int,
        hidden: Tensor,
        step: Step,
        arithmetic: Arithmetic,
        state: LayerState,
        attention: Tensor | None = None,
    ) -> LayerOutputs:
        """Runs one layer. Where `attention` is given, the MLP goes on from it in place of its own result."""

    @abstractmethod
    def logits(self, non_layer: Weights, hidden: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Computes f32 logits from the last layer's output."""

    def _f32(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).float()

    def _heads(self, values: Tensor) -> Tensor:
        """From [rows, tokens, channels] to [rows, heads, tokens, head_dim]."""
        return values.unflatten(-1, (-1, self.spec.head_dim)).transpose(1, 2)

    @staticmethod
    def _merged(heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2)
