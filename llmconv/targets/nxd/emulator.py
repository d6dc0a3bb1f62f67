"""Emulates NxD Inference's plain PyTorch code paths, including where they round.

File names in comments refer to the library's source. On a device, long prompts use attention and MoE kernels instead.
Those kernels compute the same function, and are not emulated.
"""

from dataclasses import replace
from functools import partial
from math import inf, sqrt

import torch
from torch import Tensor

from llmconv.convert.plan import Name, format_slice_key
from llmconv.emulation.arithmetic import Arithmetic
from llmconv.emulation.attention import Step, query_blocks
from llmconv.emulation.decoder import DecoderEmulator, LayerWeights
from llmconv.emulation.emulator import CENTER_HEAD, LayerState, Traits, Weights
from llmconv.numerics import TORCH_DTYPES
from llmconv.policies.roles import (
    layer_shapes,
    role_shapes,
)
from llmconv.reference.observing import LayerOutputs
from llmconv.reference.rounding import Rounding
from llmconv.targets.nxd.files import NxdFiles
from llmconv.targets.nxd.layout import DOWN, GATE_UP, add_layer_prefix, get_scale_key, get_weight_key, is_stacked
from llmconv.targets.nxd.loading import SHORTEST_PROMPT
from llmconv.targets.nxd.quantization import can_quantize

ELEMENTS_AT_A_TIME = 2**24


class NxdEmulator(DecoderEmulator):
    """Runs the class that neuron_config.json names, with padded and repeated attention heads as stored."""

    files: NxdFiles

    def __init__(self, files: NxdFiles, device: torch.device) -> None:
        super().__init__(files, device)
        dtype = TORCH_DTYPES[self.options.dtype]
        self.traits = Traits(
            hardware="AWS's compiler and kernels, and the arithmetic of Neuron hardware",
            rounding=Rounding(linear=(dtype,), head=(dtype,), embedding=(dtype,), other=(dtype,)),
            mask_fill=torch.finfo(dtype).min,
            fixed_batch_size=files.options.batch_size,
            shortest_prompt=SHORTEST_PROMPT,
            prompt_logits=False,
            left_padding=False,  # the library pads on the right, and its prefill mask is only causal (model_base.py)
            repairs=frozenset({CENTER_HEAD} if dtype != torch.float32 else ()),  # with RoPE, keys cannot be centered
        )

    def _read_non_layer(self, stage: str) -> Weights:
        shapes = role_shapes(self.spec, ("embedding" if stage == "embedding" else "head",))
        # Gathering the ranks' outputs drops the padded columns of the embedding matrix and rows of lm_head.
        return {
            role: self.files.read_joined(role, layer=None, shape=shape)[tuple(map(slice, shape))]
            for role, shape in shapes.items()
        }

    def load_layer(self, index: int) -> LayerWeights:
        spec, files = self.spec, self.files
        shapes = {role: shape for role, shape in layer_shapes(spec).items() if not is_stacked(role)}
        shapes |= {
            get_scale_key(role): (shape[0], 1)
            for role, shape in shapes.items()
            if can_quantize(spec, role) and files.saved.is_quantized(get_weight_key(role, index))
        }
        loaders = {role: partial(files.read_joined, role, index, shape) for role, shape in shapes.items()}
        expert_size = files.layout.shard_size(spec.intermediate)
        stacks = {GATE_UP: (spec.hidden, 2 * expert_size), DOWN: (expert_size, spec.hidden)}
        stacks |= {
            get_scale_key(stack): (1, shape[1])
            for stack, shape in stacks.items()
            if files.saved.is_quantized(add_layer_prefix(index, stack))
        }
        experts = {
            str(Name(key, rank)): partial(files.read, Name(add_layer_prefix(index, key), rank), shape)
            for stack, shape in stacks.items()
            for key in (format_slice_key(stack, number) for number in range(spec.experts))
            for rank in range(self.options.tp_size)
        }
        return LayerWeights(loaders, experts, self.device)

    def embed(self, non_layer: Weights, ids: Tensor, positions: Tensor, arithmetic: Arithmetic) -> Tensor:
        return arithmetic.round(non_layer["embed.weight"][ids].float())

    def logits(self, non_layer: Weights, hidden: Tensor, arithmetic: Arithmetic) -> Tensor:
        logits = super().logits(non_layer, hidden, arithmetic)
        padding = (-self.spec.vocab) % self.options.tp_size  # up to the next multiple of tp_size
        if padding and not self.files.saved.samples_on_device:
            # The library masks the padding after it has dropped it, so it masks real tokens (model_base.py).
            logits[..., -padding:] = torch.finfo(torch.float32).min
        return logits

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
        outputs = super().layer(weights, index, hidden, step, arithmetic, state, attention)
        unpadded_heads = [
            position for position, head in enumerate(self.files.layout.query_head_order()) if head is not None
        ]
        return replace(outputs, context=self._merged(self._heads(outputs.context)[:, unpadded_heads]), keys=None)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, step: Step, arithmetic: Arithmetic, state: LayerState
    ) -> Tensor:
        """Computes attention as attention_base.py does: scores are scaled after the matmul, and softmax is in fp32."""
        rounded, results = arithmetic.round_unwatched, []
        batch_size, total = step.mask.shape
        for low, high in query_blocks(step.start, total, batch_size * q.shape[1] * total):
            raw_scores = q[:, :, low - step.start : high - step.start] @ k[:, :, :high].mT
            distances = step.distances(low, high)
            visible = ((distances >= 0) & (distances < (window or inf))).expand(batch_size, 1, -1, -1)
            if state.scores:
                state.scores.include(raw_scores, visible, step.mask[:, low:high])
            scores = rounded(rounded(raw_scores) / sqrt(self.spec.head_dim))
            probabilities = rounded(torch.where(visible, scores, self.traits.mask_fill).softmax(-1))
            # The decode graph attends to the KV cache and to the new token separately, then adds the results.
            is_decode = torch.arange(low, high, device=q.device)[:, None] >= step.prompt_length
            current = probabilities.diagonal(offset=low, dim1=2, dim2=3)[..., None] * is_decode * v[:, :, low:high]
            earlier = probabilities.masked_fill((distances == 0) & is_decode, 0) @ v[:, :, :high]
            results.append(arithmetic.round(arithmetic.round(earlier) + arithmetic.round(current)))
        return torch.cat(results, 2)

    def _linear(self, weights: Weights, part: str, values: Tensor, arithmetic: Arithmetic) -> Tensor:
        output = _multiply(values, weights[f"{part}.weight"].T, _get_scales(weights, part), arithmetic)
        return arithmetic.round(output + weights[f"{part}.bias"]) if f"{part}.bias" in weights else output

    def _apply_row_parallel(
        self, weights: LayerWeights, part: str, values: Tensor, unit: int, arithmetic: Arithmetic
    ) -> Tensor:
        """Sums the ranks' partial outputs, then adds the full bias (parallel_layers/layers.py)."""
        shards = self._split_across_ranks(weights, part, values, unit)
        outputs = (_multiply(*shard, _get_scales(weights, part), arithmetic) for shard in shards)
        total = arithmetic.round(sum(outputs, values.new_zeros(())))
        return arithmetic.round(total + weights[f"{part}.bias"]) if f"{part}.bias" in weights else total

    def _mixture(self, weights: LayerWeights, tokens: Tensor, logits: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Runs each rank's shard of every chosen expert, and sums them (moe/routing.py, moe/expert_mlps_v2.py)."""
        chosen = logits.sort(descending=True, stable=True).indices[:, : self.spec.experts_per_token]
        probabilities = arithmetic.round(logits.softmax(-1).gather(1, chosen))
        probabilities = arithmetic.round(probabilities / arithmetic.round(probabilities.sum(-1, keepdim=True)))
        routes = {expert: (chosen == expert).nonzero(as_tuple=True) for expert in chosen.unique().tolist()}
        # The ranks run as one batched matmul, as many at a time as keep the weights and the outputs small.
        shard_elements = 2 * self.spec.hidden * self.files.layout.shard_size(self.spec.intermediate)
        ranks_at_a_time = max(1, ELEMENTS_AT_A_TIME // max(shard_elements, tokens.numel()))
        total = torch.zeros_like(tokens)
        for first in range(0, self.options.tp_size, ranks_at_a_time):
            ranks = range(self.options.tp_size)[first : first + ranks_at_a_time]
            rank_outputs = tokens.new_zeros(len(ranks), *tokens.shape)
            for expert, (routed, choice) in routes.items():
                inputs = tokens.index_select(0, routed)[None]  # the matmul broadcasts them to the ranks
                gate, up = _multiply(inputs, *_read_expert(weights, GATE_UP, expert, ranks), arithmetic).chunk(2, -1)
                intermediate = arithmetic.round(self._activated(gate, arithmetic) * up)
                update = _multiply(intermediate, *_read_expert(weights, DOWN, expert, ranks), arithmetic)
                update = arithmetic.round(update * probabilities[routed, choice, None])
                rank_outputs.index_copy_(1, routed, arithmetic.round(rank_outputs.index_select(1, routed).add_(update)))
            total += rank_outputs.sum(0)
        return arithmetic.round(total)


def _read_expert(weights: LayerWeights, stack: str, expert: int, ranks: range) -> tuple[Tensor, Tensor | None]:
    """Returns the ranks' shards of an expert's matrix as [ranks, in, out], and its scales if it is quantized.

    For a single rank, the first dimension is left out.
    """
    keys = [str(Name(format_slice_key(stack, expert), rank)) for rank in ranks]
    scales = [scale for key in keys if (scale := weights.get_expert(get_scale_key(key))) is not None]
    if len(keys) == 1:
        return weights[keys[0]], scales[0] if scales else None
    shards = [weights[key] for key in keys]
    if any(shard.dtype != shards[0].dtype for shard in shards):
        shards = [shard.float() for shard in shards]
    return torch.stack(shards), torch.stack(scales) if scales else None


def _get_scales(weights: Weights, part: str) -> Tensor | None:
    """Returns the scale of each output channel of a linear layer, or None if the layer is not quantized."""
    return weights[f"{part}.scale"].flatten() if f"{part}.scale" in weights else None


def _multiply(values: Tensor, matrix: Tensor, scales: Tensor | None, arithmetic: Arithmetic) -> Tensor:
    """Multiplies by `matrix` [in, out]. A quantized layer rounds the product with its codes, and then scales it.

    That product is hundreds of times larger than the result, so it may overflow fp16 (quantization_layers.py).
    """
    product = arithmetic.linear(values, matrix)
    return product if scales is None else arithmetic.round(product * scales)
