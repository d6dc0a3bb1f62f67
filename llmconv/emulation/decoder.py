"""The decoder block that both Neuron runtimes compute. Subclasses implement attention, MoE and the all-reduce.

The Neuron graphs round after every operation. Sharding a matrix by its outputs does not change any value, so the
emulator keeps a layer's weights unsharded, and shards only the matmuls whose results are summed across ranks.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import ceil, inf

import torch
from torch import Tensor

from llmconv.emulation.arithmetic import Arithmetic, activate, apply_norm
from llmconv.emulation.attention import Cache, Step, rotary_terms, rotate_half
from llmconv.emulation.emulator import Emulator, LayerState, Weights
from llmconv.reference.batching import call_batched
from llmconv.reference.observing import LayerOutputs
from llmconv.reference.weights import WeightCache

Reads = Mapping[str, Callable[[], Tensor]]  # for each role, a function that reads its tensor


class LayerWeights(Weights):
    """One layer's weights. Matrices keep their stored dtype, and other weights are cast to fp32.

    Expert weights are read on each use, because they make up most of an MoE model.
    """

    def __init__(self, dense: Reads, experts: Reads, device: torch.device) -> None:
        super().__init__()
        for role, read in dense.items():
            tensor = read().to(device)
            self[role] = tensor if tensor.dim() == 2 else tensor.float()
        self._experts, self._device = experts, device
        self._cache = WeightCache.for_experts(device) if experts else WeightCache()
        self._shards: dict[str, list[Tensor]] = {}

    def __missing__(self, key: str) -> Tensor:
        """Returns an expert's matrix in its stored dtype."""
        return self._cache.get(key, lambda: self._experts[key]().to(self._device))

    def get_expert(self, key: str) -> Tensor | None:
        """Returns an expert's tensor, or None if the layer has no such tensor."""
        return self[key] if key in self._experts else None

    def split_by_inputs(self, role: str, inputs: int) -> list[Tensor]:
        """Returns a matrix as shards of shape [`inputs`, out].

        Each shard is made dense once, unless it is in fp16, which every matmul copies to fp32 anyway.
        """
        if role not in self._shards:
            pieces = self.pop(role).split(inputs, 1)
            self._shards[role] = [each.T if each.dtype == torch.float16 else each.contiguous().T for each in pieces]
        return self._shards[role]


class DecoderEmulator(Emulator):
    """Emulates a pre-norm block with a sequential or parallel residual. The weights are keyed by role."""

    rotates_in_one_matmul = False  # if True, RoPE is a single matmul, which rounds once instead of after each term

    def logits(self, non_layer: Weights, hidden: Tensor, arithmetic: Arithmetic) -> Tensor:
        normed = self._norm(non_layer, "final_norm", hidden, arithmetic)
        return arithmetic.linear(normed, non_layer["head.weight"].T, non_layer.get("head.bias"))

    def layer(
        self,
        weights: LayerWeights,
        index: int,
        hidden: Tensor,
        step: Step,
        arithmetic: Arithmetic,
        state: LayerState,
        attention: Tensor | None = None,
    ) -> LayerOutputs:
        spec = self.spec
        normed = self._norm(weights, "attn_norm", hidden, arithmetic)
        q, k, v = (self._heads(self._linear(weights, part, normed, arithmetic)) for part in "qkv")
        if spec.qk_norm:
            q, k = self._norm(weights, "q_norm", q, arithmetic), self._norm(weights, "k_norm", k, arithmetic)
        q, k = self._rotated(q, step, arithmetic), self._rotated(k, step, arithmetic)
        cached = state.caches.setdefault(0, Cache()).extend(k, v)
        keys, values = (heads.repeat_interleave(q.shape[1] // k.shape[1], 1) for heads in cached)
        context = self._merged(self._attend(q, keys, values, spec.windows[index], step, arithmetic, state))
        attention_output = self._apply_row_parallel(weights, "o", context, spec.head_dim, arithmetic)
        residual = arithmetic.round(hidden + (attention_output if attention is None else attention))

        if spec.residual_layout != "parallel-shared-norm":
            normed = self._norm(
                weights, "mlp_norm", residual if spec.residual_layout == "sequential" else hidden, arithmetic
            )
        margin = None
        if spec.experts:
            tokens = normed.flatten(0, 1)
            logits = self._linear(weights, "router", tokens, arithmetic)
            mixture = partial(self._mixture, weights, arithmetic=arithmetic)
            update = call_batched((id(weights), arithmetic.batching_key), mixture, tokens, logits).view_as(normed)
            margin = _compute_routing_margin(logits, spec.experts_per_token).view(normed.shape[:2])
        else:
            pre_activation = self._linear(weights, "gate" if spec.gated else "up", normed, arithmetic)
            intermediate = self._activated(pre_activation, arithmetic)
            if spec.gated:
                intermediate = arithmetic.round(intermediate * self._linear(weights, "up", normed, arithmetic))
            update = self._apply_row_parallel(weights, "down", intermediate, 1, arithmetic)
        return LayerOutputs(context, attention_output, arithmetic.round(residual + update), self._merged(k), margin)

    @abstractmethod
    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, step: Step, arithmetic: Arithmetic, state: LayerState
    ) -> Tensor:
        """Returns the attention output of each attention head for the new tokens.

        `q` is not scaled yet. `k` and `v` contain all tokens so far, repeated for each query head.
        """

    @abstractmethod
    def _apply_row_parallel(
        self, weights: LayerWeights, part: str, values: Tensor, unit: int, arithmetic: Arithmetic
    ) -> Tensor:
        """Returns the output of a row-parallel layer, with bias. Inputs are sharded in multiples of `unit` channels."""

    @abstractmethod
    def _mixture(self, weights: LayerWeights, tokens: Tensor, logits: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Returns the MoE output for `tokens` [tokens, hidden], given the router logits."""

    def _split_across_ranks(
        self, weights: LayerWeights, part: str, values: Tensor, unit: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Returns each rank's input shard and [in, out] weight shard. The padding on the last ranks is omitted."""
        shard_size = ceil(values.shape[-1] / (unit * self.options.tp_size)) * unit
        return zip(values.split(shard_size, -1), weights.split_by_inputs(f"{part}.weight", shard_size), strict=True)

    def _norm(self, weights: Weights, part: str, hidden: Tensor, arithmetic: Arithmetic) -> Tensor:
        weight, bias = weights[f"{part}.weight"], weights.get(f"{part}.bias")
        return arithmetic.round(apply_norm(hidden, self.spec.norm, self.spec.eps, weight, bias))

    def _linear(self, weights: Weights, part: str, values: Tensor, arithmetic: Arithmetic) -> Tensor:
        return arithmetic.linear(values, weights[f"{part}.weight"].T, weights.get(f"{part}.bias"))

    def _activated(self, values: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Applies the MLP's activation. SiLU is a sigmoid and a multiplication, so it rounds twice."""
        if self.spec.activation == "silu":
            return arithmetic.round(values * arithmetic.round(values.sigmoid()))
        return arithmetic.round(activate(values, self.spec.activation))

    def _rotated(self, heads: Tensor, step: Step, arithmetic: Arithmetic) -> Tensor:
        """Applies RoPE to queries or keys, if the model uses RoPE."""
        rotary = self.spec.rotary
        if rotary is None:
            return heads
        cos, sin = map(arithmetic.round, rotary_terms(rotary, step.cache_positions()))
        terms = heads[..., : rotary.dim] * cos, rotate_half(heads[..., : rotary.dim], rotary) * sin
        if not self.rotates_in_one_matmul:
            terms = arithmetic.round(terms[0]), arithmetic.round(terms[1])
        return torch.cat([arithmetic.round(terms[0] + terms[1]), heads[..., rotary.dim :]], -1)


def _compute_routing_margin(logits: Tensor, chosen: int) -> Tensor:
    """Returns, for each token, the logit gap between the last chosen expert and the best expert that was not chosen."""
    # The extra column of -inf makes the gap infinite if every expert is chosen.
    ranked = torch.cat([logits.sort(descending=True).values, torch.full_like(logits[:, :1], -inf)], -1)
    return ranked[:, chosen - 1] - ranked[:, chosen]
