"""Emulates what DeepSpeed's kernels compute under `llmconv.load`, including where they round.

File names in comments refer to DeepSpeed's source. As in DeepSpeed, each rank uses its copy of the norms and biases.
"""

from functools import reduce
from math import inf

import torch
from torch import Tensor

from llmconv.emulation.arithmetic import Arithmetic, activate, apply_norm, lm_head_matmul
from llmconv.emulation.attention import (
    Cache,
    Step,
    alibi_slopes,
    query_blocks,
    rotary_terms,
    rotate_half,
)
from llmconv.emulation.emulator import CENTER_KEYS, Emulator, LayerState, Traits, Weights, list_doubling_sizes
from llmconv.errors import ArtifactError
from llmconv.numerics import TORCH_DTYPES
from llmconv.reference.observing import LayerOutputs
from llmconv.reference.rounding import Rounding
from llmconv.targets.deepspeed.files import HEAD_NORMS, QKV_BIAS, DeepSpeedFiles
from llmconv.targets.deepspeed.limits import unsupported_reason

MASK_FILL = -10000.0  # softmax.cu gives this score to future tokens and to unused registers
FIRST_SOFTMAX_BOUNDARY = 128  # from this many tokens on, softmax.cu changes its launch at each power of two


class DeepSpeedEmulator(Emulator):
    """Runs each rank's fused tensors in turn, and sums their results as a ring all-reduce does."""

    files: DeepSpeedFiles

    def __init__(self, files: DeepSpeedFiles, device: torch.device) -> None:
        super().__init__(files, device)
        if reason := unsupported_reason(self.spec, self.options.tp_size):
            raise ArtifactError(
                "unloadable", f"DeepSpeed cannot run the model that config.json in {files.folder} describes. {reason}"
            )
        cast, length = (TORCH_DTYPES[self.options.dtype],), self.options.max_length
        self.traits = Traits(
            hardware="DeepSpeed's kernels on a GPU",
            rounding=Rounding(cast, cast, cast, cast),
            mask_fill=MASK_FILL,
            fixed_gelu=True,
            boundaries=tuple(list_doubling_sizes(FIRST_SOFTMAX_BOUNDARY, length)),
            repairs=frozenset({CENTER_KEYS}),  # the logits are fp32, so centering `lm_head` gains nothing
        )

    def arithmetic(self) -> Arithmetic:
        """Returns the kernels' arithmetic. inference_context.h enables tensor cores, so fp32 matmuls use TF32."""
        return Arithmetic(super().arithmetic().dtype, tf32=self.options.dtype == "f32")

    def _read_non_layer(self, stage: str) -> Weights:
        return self.files.non_layer(stage)

    def load_layer(self, index: int) -> list[Weights]:
        ranks = (self.files.layer(rank, index) for rank in range(self.options.tp_size))
        return [{name: self._f32(tensor) for name, tensor in tensors.items()} for tensors in ranks]

    def embed(self, non_layer: Weights, ids: Tensor, positions: Tensor, arithmetic: Arithmetic) -> Tensor:
        hidden = non_layer["embed.weight"][ids].float()
        if self.spec.embed_multiplier != 1:
            hidden = arithmetic.round(hidden * self.spec.embed_multiplier)
        if "project_in.weight" in non_layer:
            hidden = arithmetic.round(hidden @ non_layer["project_in.weight"].T)
        if "positions.weight" in non_layer:
            hidden = arithmetic.round(hidden + non_layer["positions.weight"][positions + self.spec.position_offset])
        if self.spec.embed_norm:
            hidden = self._norm(hidden, non_layer["embed_norm.weight"], non_layer.get("embed_norm.bias"), arithmetic)
        return hidden

    def logits(self, non_layer: Weights, hidden: Tensor, arithmetic: Arithmetic) -> Tensor:
        if self.spec.final_norm:
            hidden = self._norm(
                hidden, non_layer.get("final_norm.weight"), non_layer.get("final_norm.bias"), arithmetic
            )
        if "project_out.weight" in non_layer:
            hidden = arithmetic.round(hidden @ non_layer["project_out.weight"].T)
        logits = lm_head_matmul(hidden, non_layer["head.weight"]) + non_layer.get("head.bias", 0)
        return logits * self.spec.logit_multiplier

    def layer(
        self,
        weights: list[Weights],
        index: int,
        hidden: Tensor,
        step: Step,
        arithmetic: Arithmetic,
        state: LayerState,
        attention: Tensor | None = None,
    ) -> LayerOutputs:
        residual_layout, tp_size = self.spec.residual_layout, self.options.tp_size
        normed = [
            hidden if residual_layout == "post-norm" else self._first_norm(shard, hidden, arithmetic)
            for shard in weights
        ]
        keys, contexts = zip(
            *(
                self._attend(shard, rank, index, normed[rank], step, arithmetic, state)
                for rank, shard in enumerate(weights)
            ),
            strict=True,
        )
        partials = [
            arithmetic.linear(x, shard["attention.attn_ow"]) for x, shard in zip(contexts, weights, strict=True)
        ]
        biases = [shard.get("attention.attn_ob", hidden.new_zeros(())) for shard in weights]
        bias = sum(biases) / tp_size
        total = _all_reduce(partials, arithmetic)
        computed_attention = total + bias
        if attention is not None:
            total = attention - bias
            partials = [total / tp_size] * tp_size

        outputs = []
        for rank, shard in enumerate(weights):
            # gelu.cu: every rank has the whole residual and biases, and adds them divided by tp_size.
            if residual_layout.startswith("parallel"):
                inputs = self._second_norm(shard, hidden, arithmetic) if residual_layout == "parallel" else normed[rank]
                shared = hidden + biases[rank] + shard["mlp.output_b"]
                outputs.append(
                    arithmetic.round(partials[rank] + self._mlp(shard, inputs, arithmetic) + shared / tp_size)
                )
                continue
            # The RMS kernel takes no bias, so ds_mlp's op adds it to attention's output first.
            residual = hidden + (arithmetic.round(total + biases[rank]) if self.spec.gated else total + biases[rank])
            inputs = self._second_norm(shard, arithmetic.round(residual), arithmetic)
            update = self._mlp(shard, inputs, arithmetic)
            if residual_layout == "post-norm":
                # This kernel does not divide by tp_size. The files store output_w times tp_size to compensate.
                outputs.append(arithmetic.round(inputs + update + shard["mlp.output_b"]))
            elif self.spec.gated:
                outputs.append(arithmetic.round(update + arithmetic.round(residual) / tp_size))
            else:
                outputs.append(arithmetic.round(update + (residual + shard["mlp.output_b"]) / tp_size))
        output = _all_reduce(outputs, arithmetic)
        if residual_layout == "post-norm":
            # Each rank continues from its own result. The results are equal unless one rank's norm weights are wrong,
            # and taking the mean exposes that error.
            # The all-reduce gave tp_size times the output, so epsilon is scaled as the variance is.
            normed_outputs = [self._first_norm(shard, output, arithmetic, eps_gain=tp_size**2) for shard in weights]
            output = arithmetic.round(torch.stack(normed_outputs).mean(0))
        return LayerOutputs(torch.cat(contexts, -1), computed_attention, output, torch.cat(keys, -1))

    def _norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, arithmetic: Arithmetic, eps_gain: int = 1
    ) -> Tensor:
        """Applies a norm as PyTorch does outside the layers. Epsilon is multiplied by `eps_gain`."""
        if self.spec.norm == "rms" and weight is not None:
            return arithmetic.round(
                arithmetic.round(apply_norm(x, "rms", self.spec.eps, weight=None, bias=None)) * weight
            )
        return arithmetic.round(apply_norm(x, self.spec.norm, self.spec.eps * eps_gain, weight, bias))

    def _kernel_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, arithmetic: Arithmetic, eps_gain: int = 1
    ) -> Tensor:
        """Applies a norm as the kernels do inside a layer. rms_norm.cu also rounds the normalizing factor."""
        if self.spec.norm == "layer":
            return self._norm(x, weight, bias, arithmetic, eps_gain)
        factor = arithmetic.round_unwatched(torch.rsqrt(x.square().mean(-1, keepdim=True) + self.spec.eps))
        return arithmetic.round(arithmetic.round(x * factor) * weight)

    def _first_norm(self, shard: Weights, x: Tensor, arithmetic: Arithmetic, eps_gain: int = 1) -> Tensor:
        return self._kernel_norm(x, shard["norm_w"], shard.get("norm_b"), arithmetic, eps_gain)

    def _second_norm(self, shard: Weights, x: Tensor, arithmetic: Arithmetic) -> Tensor:
        return self._kernel_norm(x, shard["mlp.attn_nw"], shard.get("mlp.attn_nb"), arithmetic)

    def _mlp(self, shard: Weights, inputs: Tensor, arithmetic: Arithmetic) -> Tensor:
        intermediate = arithmetic.linear(inputs, shard["mlp.inter_w"])
        if self.spec.gated:
            up, gate = intermediate.chunk(2, -1)
            intermediate = up * arithmetic.round(activate(gate, self.spec.activation))
        else:
            intermediate = activate(intermediate + shard["mlp.inter_b"], self.spec.activation)
        return arithmetic.linear(arithmetic.round(intermediate), shard["mlp.output_w"])

    def _attend(
        self,
        shard: Weights,
        rank: int,
        index: int,
        normed: Tensor,
        step: Step,
        arithmetic: Arithmetic,
        state: LayerState,
    ) -> tuple[Tensor, Tensor]:
        """Returns this rank's keys and the outputs of its attention heads."""
        spec, alibi = self.spec, self.spec.positions == "alibi"
        heads, kv_heads = spec.heads // self.options.tp_size, spec.kv_heads // self.options.tp_size
        fused = self._heads(arithmetic.linear(normed, shard["attention.attn_qkvw"], shard.get(QKV_BIAS)))
        if spec.qkv_clip:
            fused = fused.clamp(-arithmetic.constant(spec.qkv_clip), arithmetic.constant(spec.qkv_clip))
        # Only DeepSpeed's ALiBi class interleaves q, k and v by attention head (ds_attention.py).
        q, k, v = fused.unflatten(1, (heads, 3)).unbind(2) if alibi else fused.split([heads, kv_heads, kv_heads], 1)
        if spec.qk_norm:
            q, k = (
                arithmetic.round(apply_norm(x, spec.norm, spec.eps, shard[f"{part}.weight"], shard.get(f"{part}.bias")))
                for x, part in zip((q, k), HEAD_NORMS, strict=True)
            )
        q, k = self._rotated(q, step, arithmetic), self._rotated(k, step, arithmetic)
        cached = state.caches.setdefault(rank, Cache()).extend(k, v)
        keys, values = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in cached)

        batch_size, total = step.mask.shape
        scale, window, results = spec.scales[index], spec.windows[index], []
        for low, high in query_blocks(step.start, total, batch_size * heads * total):
            scores = arithmetic.matmul(q[:, :, low - step.start : high - step.start], keys[:, :, :high].mT)
            distances = step.distances(low, high)
            if alibi:
                slopes = alibi_slopes(spec.heads).to(scores)[rank * heads : (rank + 1) * heads, None, None]
                scores = arithmetic.round_unwatched(arithmetic.round(scores) - slopes / scale * distances.clamp(min=0))
                scores = scores * scale
            else:
                scores = arithmetic.round_unwatched(scores * scale)
            visible = (distances >= 0) & (distances < (window or inf)) & step.mask[:, None, None, :high]
            if state.scores:
                state.scores.include(scores, visible, step.mask[:, low:high])
            # Padding and windows are masked by addition, so an infinite score there is not hidden.
            scores = scores + torch.where(visible, 0, torch.finfo(arithmetic.dtype).min)
            scores = scores.masked_fill(distances < 0, MASK_FILL)
            top = scores.amax(-1, keepdim=True).clamp(min=MASK_FILL)
            terms = (scores - top).exp()
            # The future keys beyond this block score MASK_FILL, so they count in the softmax's denominator too.
            masked_terms = (total - high + 1) * (MASK_FILL - top).exp()
            weights = terms / (terms.sum(-1, keepdim=True) + masked_terms)
            results.append(
                arithmetic.round(arithmetic.matmul(arithmetic.round_unwatched(weights), values[:, :, :high]))
            )
        return self._merged(k), self._merged(torch.cat(results, 2))

    def _rotated(self, heads: Tensor, step: Step, arithmetic: Arithmetic) -> Tensor:
        rotary = self.spec.rotary
        if rotary is None:
            return heads
        cos, sin = rotary_terms(rotary, step.cache_positions())
        rotated = heads[..., : rotary.dim] * cos + rotate_half(heads[..., : rotary.dim], rotary) * sin
        return torch.cat([arithmetic.round(rotated), heads[..., rotary.dim :]], -1)


def _all_reduce(partials: list[Tensor], arithmetic: Arithmetic) -> Tensor:
    """Returns the sum as a ring all-reduce computes it: one rank at a time, rounded to the layer's dtype."""
    return reduce(lambda total, partial: arithmetic.round(total + partial), partials)
