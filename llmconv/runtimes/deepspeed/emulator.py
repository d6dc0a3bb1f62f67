"""What DeepSpeed's kernels compute as `llmconv.load` drives them, and where they round.

File names in comments are DeepSpeed's. Each rank works on its own copy of the norms and biases, as it does there.
"""

from functools import reduce

import torch
from torch import Tensor

from llmconv.errors import ArtifactError
from llmconv.runtimes.arithmetic import Arithmetic, activate, head_product, normalise
from llmconv.runtimes.attention import (
    Cache,
    Step,
    alibi_slopes,
    distances,
    positions_of,
    quarter_turn,
    query_blocks,
    rotary_terms,
)
from llmconv.runtimes.deepspeed.files import QKV_BIAS, DeepSpeedFiles
from llmconv.runtimes.deepspeed.kernel_limits import obstacle
from llmconv.runtimes.emulator import Emulator, LayerState, Trace, Weights


class DeepSpeedEmulator(Emulator):
    files: DeepSpeedFiles
    mask_fill = -10000.0  # softmax.cu: the score of a future token, and of a register that holds none

    def __init__(self, files: DeepSpeedFiles, device: torch.device) -> None:
        super().__init__(files, device)
        if reason := obstacle(self.spec, self.options.degree):
            raise ArtifactError(
                "unloadable", f"DeepSpeed cannot run {files.folder} as its config.json stands. {reason}"
            )

    def arithmetic(self) -> Arithmetic:
        """cuBLAS is put in tensor-op mode (inference_context.h), so f32 products keep ten bits."""
        return Arithmetic(super().arithmetic().dtype, tf32=self.options.dtype == "f32")

    def _read_ends(self, stage: str) -> Weights:
        return self.files.ends(stage)

    def load_layer(self, index: int) -> list[Weights]:
        ranks = (self.files.layer(rank, index) for rank in range(self.options.degree))
        return [{name: self._f32(tensor) for name, tensor in tensors.items()} for tensors in ranks]

    def embed(self, ends: Weights, ids: Tensor, positions: Tensor, math: Arithmetic) -> Tensor:
        hidden = ends["embed.weight"][ids].float()
        if "project_in.weight" in ends:
            hidden = math.round(hidden @ ends["project_in.weight"].T)
        if "positions.weight" in ends:
            hidden = math.round(hidden + ends["positions.weight"][positions + self.spec.position_offset])
        if self.spec.embed_norm:
            hidden = self._norm(hidden, ends["embed_norm.weight"], ends["embed_norm.bias"], math)
        return hidden

    def logits(self, ends: Weights, hidden: Tensor, math: Arithmetic) -> Tensor:
        if self.spec.final_norm:
            hidden = self._norm(hidden, ends.get("final_norm.weight"), ends.get("final_norm.bias"), math)
        if "project_out.weight" in ends:
            hidden = math.round(hidden @ ends["project_out.weight"].T)
        return head_product(hidden, ends["head.weight"]) + ends.get("head.bias", 0)

    def layer(
        self,
        weights: list[Weights],
        index: int,
        hidden: Tensor,
        step: Step,
        math: Arithmetic,
        state: LayerState,
        attention: Tensor | None = None,
    ) -> Trace:
        wiring, degree = self.spec.wiring, self.options.degree
        normed = [hidden if wiring == "post-norm" else self._first_norm(own, hidden, math) for own in weights]
        keys, contexts = zip(
            *(self._attend(own, rank, index, normed[rank], step, math, state) for rank, own in enumerate(weights)),
            strict=True,
        )
        partials = [math.linear(x, own["attention.attn_ow"]) for x, own in zip(contexts, weights, strict=True)]
        biases = [own.get("attention.attn_ob", hidden.new_zeros(())) for own in weights]
        bias = sum(biases) / degree
        total = _all_reduce(partials, math)
        own_attention = total + bias
        if attention is not None:
            total = attention - bias
            partials = [total / degree] * degree

        outputs = []
        for rank, own in enumerate(weights):
            # gelu.cu: every rank holds the whole residual and biases, and adds its 1/degree share of them.
            if wiring.startswith("parallel"):
                inputs = self._second_norm(own, hidden, math) if wiring == "parallel" else normed[rank]
                shared = hidden + biases[rank] + own["mlp.output_b"]
                outputs.append(math.round(partials[rank] + self._mlp(own, inputs, math) + shared / degree))
                continue
            # The RMS kernel takes no bias, so ds_mlp's op adds it to attention's output first.
            residual = hidden + (math.round(total + biases[rank]) if self.spec.gated else total + biases[rank])
            inputs = self._second_norm(own, math.round(residual), math)
            update = self._mlp(own, inputs, math)
            if wiring == "post-norm":  # no share is taken here; the files hold output_w times the degree instead
                outputs.append(math.round(inputs + update + own["mlp.output_b"]))
            elif self.spec.gated:
                outputs.append(math.round(update + math.round(residual) / degree))
            else:
                outputs.append(math.round(update + (residual + own["mlp.output_b"]) / degree))
        output = _all_reduce(outputs, math)
        if wiring == "post-norm":
            # Each rank goes on from its own result. They are equal unless a rank's norm is wrong, which the mean shows.
            closed = [self._first_norm(own, output, math, degree**2) for own in weights]
            output = math.round(torch.stack(closed).mean(0))
        return Trace(torch.cat(keys, -1), torch.cat(contexts, -1), own_attention, output)

    def _norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, math: Arithmetic, gain: int = 1) -> Tensor:
        if self.spec.norm == "rms" and weight is not None:
            return math.round(math.round(normalise(x, "rms", self.spec.eps, None, None)) * weight)
        return math.round(normalise(x, self.spec.norm, self.spec.eps * gain, weight, bias))

    def _kernel_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, math: Arithmetic, gain: int = 1) -> Tensor:
        if self.spec.norm == "layer":
            return self._norm(x, weight, bias, math, gain)
        factor = math.round_unwatched(torch.rsqrt(x.square().mean(-1, keepdim=True) + self.spec.eps))  # rms_norm.cu
        return math.round(math.round(x * factor) * weight)

    def _first_norm(self, own: Weights, x: Tensor, math: Arithmetic, eps_gain: int = 1) -> Tensor:
        return self._kernel_norm(x, own["norm_w"], own.get("norm_b"), math, eps_gain)

    def _second_norm(self, own: Weights, x: Tensor, math: Arithmetic) -> Tensor:
        return self._kernel_norm(x, own["mlp.attn_nw"], own.get("mlp.attn_nb"), math)

    def _mlp(self, own: Weights, inputs: Tensor, math: Arithmetic) -> Tensor:
        units = math.linear(inputs, own["mlp.inter_w"])
        if self.spec.gated:
            up, gate = units.chunk(2, -1)
            units = up * math.round(activate(gate, self.spec.activation))
        else:
            units = activate(units + own["mlp.inter_b"], self.spec.activation)
        return math.linear(math.round(units), own["mlp.output_w"])

    def _attend(
        self, own: Weights, rank: int, index: int, normed: Tensor, step: Step, math: Arithmetic, state: LayerState
    ) -> tuple[Tensor, Tensor]:
        """This rank's keys, and its heads' results."""
        spec, alibi = self.spec, self.spec.positions == "alibi"
        heads, kv_heads = spec.heads // self.options.degree, spec.kv_heads // self.options.degree
        fused = self._heads(math.linear(normed, own["attention.attn_qkvw"], own.get(QKV_BIAS)))
        # BLOOM's class alone keeps q, k and v together head by head (ds_attention.py).
        q, k, v = fused.unflatten(1, (heads, 3)).unbind(2) if alibi else fused.split([heads, kv_heads, kv_heads], 1)
        q, k = self._rotated(q, step, math), self._rotated(k, step, math)
        cached = state.caches.setdefault(rank, Cache()).extend(k, v)
        keys, values = (tensor.repeat_interleave(heads // kv_heads, 1) for tensor in cached)

        rows, total = step.mask.shape
        scale, window, results = spec.scales[index], spec.windows[index], []
        for low, high in query_blocks(step.start, total, rows * heads * total):
            scores = math.product(q[:, :, low - step.start : high - step.start], keys[:, :, :high].mT)
            if alibi:
                slopes = alibi_slopes(spec.heads).to(scores)[rank * heads : (rank + 1) * heads, None, None]
                offsets = math.round(slopes * positions_of(step.mask)[:, None, None, :high])
                scores = math.round(scores) * scale + offsets
            else:
                scores = math.round_unwatched(scores * scale)
            back = distances(low, high, scores.device)
            visible = (back >= 0) & (back < (window or total)) & step.mask[:, None, None, :high]
            if state.scores:
                state.scores.include(scores, visible, step.mask[:, low:high])
            # Padding and windows are masked by addition, so an infinite score there is not hidden.
            scores = scores + torch.where(visible, 0, torch.finfo(math.dtype).min)
            scores = scores.masked_fill(back < 0, self.mask_fill)
            top = scores.amax(-1, keepdim=True).clamp(min=self.mask_fill)
            terms = (scores - top).exp()
            weights = terms / (terms.sum(-1, keepdim=True) + (total - high + 1) * (self.mask_fill - top).exp())
            results.append(math.round(math.product(math.round_unwatched(weights), values[:, :, :high])))
        return self._merged(k), self._merged(torch.cat(results, 2))

    def _rotated(self, heads: Tensor, step: Step, math: Arithmetic) -> Tensor:
        rotary = self.spec.rotary
        if rotary is None:
            return heads
        cos, sin = rotary_terms(rotary, step.slots())
        turned = heads[..., : rotary.dim] * cos + quarter_turn(heads[..., : rotary.dim], rotary) * sin
        return torch.cat([math.round(turned), heads[..., rotary.dim :]], -1)


def _all_reduce(partials: list[Tensor], math: Arithmetic) -> Tensor:
    """A ring adds one rank at a time, in the layer's dtype."""
    return reduce(lambda total, partial: math.round(total + partial), partials)
