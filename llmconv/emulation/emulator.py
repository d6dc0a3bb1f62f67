"""The base class of all emulators. An emulator runs one stage at a time, so the whole model is never in memory."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmconv.emulation.arithmetic import Arithmetic
from llmconv.emulation.attention import Cache, ScoreRange, Step
from llmconv.emulation.files import ArtifactFiles
from llmconv.numerics import TORCH_DTYPES
from llmconv.reference.observing import LayerOutputs
from llmconv.reference.rounding import Rounding

CENTER_KEYS, CENTER_HEAD = "centre-keys", "centre-head"  # the names in `Traits.repairs`
Weights = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Describes how a runtime behaves on one artifact. The evidence levels are in the artifact's options."""

    hardware: str  # the report's name for the hardware that only the device check runs on
    rounding: Rounding  # the casts that the weights go through in an artifact that llmconv wrote
    mask_fill: float  # the score of a masked position; no runtime uses minus infinity
    half_scores: bool = True  # attention scores are stored at the artifact's dtype
    fixed_eps: bool = False  # the runtime hard-codes the norm epsilon and ignores the config
    fixed_gelu: bool = False  # the runtime computes one form of GELU, whichever form the config asks for
    fixed_batch_size: int | None = None  # the only batch size that the runtime accepts, or None for any batch size
    shortest_prompt: int = 1  # the shortest prompt for which the runtime returns correct logits
    longest_prompt: int | None = None  # the longest prefill that can be checked; longer sequences use decode
    prompt_logits: bool = True  # prefill returns logits for every prompt token, not only the last token
    left_padding: bool = True  # the runtime supports left padding
    boundaries: tuple[int, ...] = ()  # the lengths at which the runtime switches to another graph or kernel
    repairs: frozenset[str] = frozenset()  # the repairs that the artifact can store and that could help this runtime


def list_doubling_sizes(first: int, limit: int) -> list[int]:
    """Returns the usual bucket sizes: `first`, 2 * `first`, 4 * `first` and so on below `limit`, then `limit`."""
    sizes = [first * 2**power for power in range(limit.bit_length())]
    return [size for size in sizes if size < limit] + [limit]


@dataclass
class LayerState:
    """One layer's KV caches for one sequence, and the range of its attention scores."""

    caches: dict[int, Cache] = field(default_factory=dict)  # by rank
    scores: ScoreRange | None = None  # updated during attention, unless it is None


class Emulator(ABC):
    """Computes what a runtime would compute from an artifact's files, including the runtime's bugs and rounding."""

    traits: Traits

    def __init__(self, files: ArtifactFiles, device: torch.device) -> None:
        self.files, self.device = files, device
        self.spec, self.options = files.spec, files.options

    def arithmetic(self) -> Arithmetic:
        """Returns an `Arithmetic` that rounds as the runtime does at the artifact's dtype."""
        return Arithmetic(TORCH_DTYPES[self.options.dtype])

    def load_non_layer(self, stage: str) -> Weights:
        """Returns the weights of the `embedding` or `head` stage.

        The embedding matrix and lm_head keep their stored dtype, and all other weights are cast to fp32.
        """
        non_layer = self._read_non_layer(stage)
        stored_dtype_roles = ("embed.weight", "head.weight")
        return {
            role: t.to(self.device) if role in stored_dtype_roles else self._f32(t) for role, t in non_layer.items()
        }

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
        """Runs one layer.

        If `attention` is given, the rest of the layer uses it instead of the computed attention output.
        """

    @abstractmethod
    def logits(self, non_layer: Weights, hidden: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Computes fp32 logits from the last layer's output."""

    def _f32(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).float()

    def _heads(self, values: Tensor) -> Tensor:
        """Reshapes [batch, tokens, channels] to [batch, heads, tokens, head_dim]."""
        return values.unflatten(-1, (-1, self.spec.head_dim)).transpose(1, 2)

    @staticmethod
    def _merged(heads: Tensor) -> Tensor:
        """Reshapes [batch, heads, tokens, head_dim] to [batch, tokens, channels]."""
        return heads.transpose(1, 2).flatten(2)
