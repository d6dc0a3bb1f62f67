"""One decode step through Llama-style layers, with Triton kernels between cuBLAS's matmuls.

DeepSpeed's layer spends separate kernels on adding the residual and on summing a split matmul, and none of its kernels
can start early. At batch size 1, that costs 7% of a step. These kernels round at the same points as DeepSpeed's
rms_norm.cu and gelu.cu.
"""
# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as its own types.

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmconv.policies.spec import Spec
from llmconv.targets.deepspeed.dependent_launch import choose_launch_options, wait_for_inputs
from llmconv.targets.deepspeed.limits import VECTOR

CHANNELS_PER_WARP = 256
MOST_WARPS = 16
# The output and down projections have too few outputs to fill a GPU at a small batch size, so their inputs are split.
SPLITS = 4  # the fastest of 2, 4 and 8 on an H200, at Llama-7B's shape
MAX_SPLIT_BATCH_SIZE = 8


class GatedRmsLayers:
    """Runs the weights of DeepSpeed's layers, for a model with RMSNorm. `limits.py` gives such a model a gated MLP."""

    def __init__(self, spec: Spec, layers: Sequence[Any], device: torch.device) -> None:
        self._spec, self._layers, self._launch_options = spec, layers, choose_launch_options(device)
        self._bmm_outputs_f32 = device.type == "cuda" and "dtype" in torch.ops.aten.bmm.overloads()  # from torch 2.8 on

    def __call__(self, hidden: Tensor, attend: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Updates `hidden` [batch, 1, hidden size] in place, and returns it. `attend` takes a layer's index and QKV."""
        update = None
        for index, layer in enumerate(self._layers):
            attention, mlp = layer.attention, layer.mlp
            qkv = self.add_and_norm(hidden, update, layer.norm_w) @ attention.attn_qkvw
            if attention.attn_qkvb is not None:
                qkv += attention.attn_qkvb
            attention.adjust_qkv(qkv)
            update = self._project_in_splits(attend(index, qkv), attention.attn_ow)
            up_and_gate = self.add_and_norm(hidden, update, mlp.attn_nw, attention.attn_ob) @ mlp.inter_w
            update = self._project_in_splits(self.activate(up_and_gate), mlp.output_w)
        self.add_and_norm(hidden, update, self._layers[0].norm_w)  # only the addition is needed
        return hidden

    def _project_in_splits(self, values: Tensor, matrix: Tensor) -> Tensor:
        """Returns terms [splits, batch, outputs] whose sum is `values @ matrix`. Several terms are in fp32."""
        values, is_f32 = values[:, 0], values.dtype == torch.float32
        is_aligned = len(matrix) % (SPLITS * VECTOR) == 0
        if len(values) > MAX_SPLIT_BATCH_SIZE or not is_aligned or not (is_f32 or self._bmm_outputs_f32):
            return (values @ matrix)[None]
        left, right = values.unflatten(1, (SPLITS, -1)).transpose(0, 1), matrix.unflatten(0, (SPLITS, -1))
        return torch.bmm(left, right) if is_f32 else torch.bmm(left, right, out_dtype=torch.float32)

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Adds the terms of `update` and their `bias` to `hidden` in place, and returns the RMSNorm of the result."""
        normed, width = torch.empty_like(hidden), triton.next_power_of_2(self._spec.hidden)
        _add_and_norm[(len(hidden),)](
            hidden,
            update,
            bias,
            weight,
            normed,
            self._spec.eps,
            SIZE=self._spec.hidden,
            WIDTH=width,
            TERMS=0 if update is None else len(update),
            num_warps=min(triton.cdiv(width, CHANNELS_PER_WARP), MOST_WARPS),
            **self._launch_options,
        )
        return normed

    def activate(self, up_and_gate: Tensor) -> Tensor:
        """Returns the first half of the channels, multiplied by the activation of the second half."""
        size = up_and_gate.shape[-1] // 2
        result = up_and_gate.new_empty(len(up_and_gate), 1, size)
        _activate[len(result), triton.cdiv(size, CHANNELS_PER_WARP)](
            up_and_gate,
            result,
            SIZE=size,
            BLOCK=CHANNELS_PER_WARP,
            GELU=self._spec.activation == "gelu_erf",
            num_warps=1,
            **self._launch_options,
        )
        return result


@triton.jit
def _add_and_norm(
    hidden,
    update,
    bias,
    weight,
    normed,
    eps,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Computes one token. SIZE is the hidden size, and WIDTH is SIZE rounded up to a power of two."""
    dtype = hidden.dtype.element_ty
    channels = tl.arange(0, WIDTH)
    at, used = tl.program_id(0).to(tl.int64) * SIZE + channels, channels < SIZE
    gain = tl.load(weight + channels, used, 0.0).to(tl.float32)
    wait_for_inputs(EARLY)
    total = tl.load(hidden + at, used, 0.0).to(tl.float32)
    if update is not None:
        added = tl.zeros([WIDTH], tl.float32)
        for term in tl.static_range(TERMS):
            added += tl.load(update + term * tl.num_programs(0) * SIZE + at, used, 0.0)
        if bias is not None:
            added = added.to(dtype).to(tl.float32) + tl.load(bias + channels, used, 0.0)
        total = (total + added.to(dtype).to(tl.float32)).to(dtype).to(tl.float32)
        tl.store(hidden + at, total.to(dtype), used)
    scale = tl.rsqrt(tl.sum(total * total, 0) / SIZE + eps).to(dtype).to(tl.float32)
    tl.store(normed + at, ((total * scale).to(dtype).to(tl.float32) * gain).to(dtype), used)


@triton.jit
def _activate(up_and_gate, result, SIZE: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, EARLY: tl.constexpr):
    """Computes one block of one token's channels, with SiLU or exact GELU."""
    wait_for_inputs(EARLY)
    dtype = result.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, used = up_and_gate + 2 * token * SIZE + channels, channels < SIZE
    up, gate = tl.load(at, used, 0.0).to(tl.float32), tl.load(at + SIZE, used, 0.0).to(tl.float32)
    passed = 0.5 * (1 + tl.erf(gate * 0.7071067811865476)) if GELU else tl.sigmoid(gate)
    activated = (gate * passed).to(dtype).to(tl.float32)
    tl.store(result + token * SIZE + channels, (up * activated).to(dtype), used)
