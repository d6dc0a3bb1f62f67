"""Triton kernels for the attention of one decode step, on the KV cache that DeepSpeed filled during prefill.

DeepSpeed's attention kernel takes the cache length as a launch argument, which a CUDA graph would freeze. These kernels
read everything that changes between steps and between sequences from GPU memory. They round queries, keys and scores
as DeepSpeed's kernel does.
"""
# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as its own types.

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmconv.emulation.attention import alibi_slopes, rotary_terms
from llmconv.policies.spec import Spec
from llmconv.targets.deepspeed.dependent_launch import choose_launch_options, wait_for_inputs

# The fastest settings in a sweep on an H200, over head dimensions 128 and 256, batch sizes 1 and 8, and 200 and 2,000
# tokens.
PROGRAMS = 1024  # Enough to fill a GPU. If the batch has fewer attention heads, their keys are split into parts.
MOST_PARTS = 32
TILE = 2048  # the bytes of keys, and of values, that a program loads at a time
STAGES = 3  # the number of tiles that are being loaded at once


class DecodeAttention:
    """Decode attention for every layer of a single-rank model. Sequences are padded on the left."""

    def __init__(self, spec: Spec, max_length: int, device: torch.device) -> None:
        self._spec, self._windows = spec, [min(window or max_length, max_length) for window in spec.windows]
        self.position = torch.zeros(1, dtype=torch.int32, device=device)  # the cache position of the next token
        # For each layer: the address of its keys, the address of its values, and the stride between attention heads.
        self._caches = torch.zeros(spec.layers, 3, dtype=torch.long, device=device)
        self._slopes = alibi_slopes(spec.heads).to(device) if spec.positions == "alibi" else None
        self._launch_options = choose_launch_options(device)
        positions = torch.arange(max_length, device=device)
        self._cos_and_sin = rotary_terms(spec.rotary, positions) if spec.rotary else (None, None)

    def use(self, caches: list[tuple[Tensor, Tensor]]) -> None:
        """Selects each layer's KV cache. Each tensor starts a contiguous [batch, heads, positions, head_dim] buffer."""
        addresses = [(keys.data_ptr(), values.data_ptr(), keys.stride(1)) for keys, values in caches]
        self._caches.copy_(torch.tensor(addresses))

    def seek(self, position: int) -> None:
        """Sets the cache position of the next token."""
        self.position.fill_(position)

    def __call__(self, layer: int, qkv: Tensor, padding: Tensor) -> Tensor:
        """Caches the new token's keys and values, and returns its attention context.

        `padding` is the number of padding tokens in each sequence.
        """
        spec, rotary, heads = self._spec, self._spec.rotary, len(qkv) * self._spec.heads
        parts, width = min(triton.cdiv(PROGRAMS, heads), MOST_PARTS), triton.next_power_of_2(spec.head_dim)
        sums = qkv.new_empty(heads, parts, spec.head_dim, dtype=torch.float32)
        tops, totals = sums.new_empty(heads, parts), sums.new_empty(heads, parts)
        context = qkv.new_empty(len(qkv), 1, spec.attention_width)
        _attend_to_part[heads, parts](
            qkv,
            self._caches,
            self.position,
            padding,
            *self._cos_and_sin,
            self._slopes,
            sums,
            tops,
            totals,
            layer,
            spec.scales[layer],
            self._windows[layer],
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            SIZE=spec.head_dim,
            WIDTH=width,
            ROTARY=rotary.dim if rotary else 0,
            INTERLEAVED=bool(rotary and rotary.interleaved),
            BLOCK=max(1, TILE // (width * qkv.itemsize)),
            STAGES=STAGES,
            num_warps=1,
            **self._launch_options,
        )
        _join_parts[(heads,)](
            sums,
            tops,
            totals,
            context,
            parts,
            SIZE=spec.head_dim,
            WIDTH=width,
            PARTS=MOST_PARTS,
            **self._launch_options,
        )
        return context


@triton.jit(do_not_specialize=["layer", "window"])
def _attend_to_part(
    qkv,
    caches,
    new_position,
    padding,
    cos,
    sin,
    slopes,
    sums,
    tops,
    totals,
    layer,
    scale,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Computes a partial softmax over one part of the keys of one attention head.

    Stores the maximum score in `tops`, the sum of exp(score - maximum) in `totals`, and the sum of the values weighted
    by those terms in `sums`. SIZE is the head dimension, and WIDTH is SIZE rounded up to a power of two.
    """
    wait_for_inputs(EARLY)
    batch_head, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence, head, group = batch_head // HEADS, batch_head % HEADS, HEADS // KV_HEADS
    dtype = qkv.dtype.element_ty
    channels = tl.arange(0, WIDTH)
    in_head = channels < SIZE
    position = tl.load(new_position)

    qkv += sequence * (HEADS + 2 * KV_HEADS) * SIZE
    if slopes is None:
        slope = None
        query_at, key_at = qkv + head * SIZE, qkv + (HEADS + head // group) * SIZE
        value_at = key_at + KV_HEADS * SIZE
    else:  # DeepSpeed's ALiBi class interleaves q, k and v by attention head
        slope = tl.load(slopes + head)
        query_at = qkv + 3 * head * SIZE
        key_at, value_at = query_at + SIZE, query_at + 2 * SIZE
    query = _load_with_rope(query_at, channels, position, cos, sin, SIZE, ROTARY, INTERLEAVED).to(tl.float32)
    key = _load_with_rope(key_at, channels, position, cos, sin, SIZE, ROTARY, INTERLEAVED)
    value = tl.load(value_at + channels, in_head, 0.0)

    # The cache repeats a KV head for each query head of its group. Only the first copy is read and updated.
    offset = tl.multiple_of(tl.load(caches + 3 * layer + 2), 8) * (batch_head - head % group)
    keys = tl.multiple_of(tl.load(caches + 3 * layer).to(tl.pointer_type(dtype)), 16) + offset
    values = tl.multiple_of(tl.load(caches + 3 * layer + 1).to(tl.pointer_type(dtype)), 16) + offset
    writes = in_head & (part == 0) & (head % group == 0)
    tl.store(keys + position * SIZE + channels, key, writes)
    tl.store(values + position * SIZE + channels, value, writes)

    # Each lane of a block keeps a separate running softmax, so that threads seldom wait for each other in the loop.
    # Every lane starts from the new token's score, but only one lane adds the token to its sums. No lane reads the new
    # token's cache position, because another program may be writing it.
    lanes = tl.arange(0, BLOCK)
    top = tl.zeros([BLOCK], tl.float32) + _compute_scores(tl.sum(query * key.to(tl.float32), 0), 0, scale, slope, dtype)
    total = ((part == 0) & (lanes == 0)).to(tl.float32)
    weighted = total[:, None] * value.to(tl.float32)[None, :]
    first = tl.maximum(tl.load(padding + sequence).to(tl.int32), position + 1 - window)
    for low in tl.range(first + part * BLOCK, position, parts * BLOCK, num_stages=STAGES):
        positions = low + lanes
        at, cached = positions[:, None] * SIZE + channels[None, :], (positions < position)[:, None] & in_head[None, :]
        some_keys, some_values = tl.load(keys + at, cached, 0.0), tl.load(values + at, cached, 0.0)
        scores = _compute_scores(
            tl.sum(query[None, :] * some_keys.to(tl.float32), 1), position - positions, scale, slope, dtype
        )
        scores = tl.where(positions < position, scores, float("-inf"))
        new_top = tl.maximum(top, scores)
        weights, rescale = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * rescale + weights
        weighted = weighted * rescale[:, None] + weights[:, None] * some_values.to(tl.float32)
        top = new_top

    top, total, weighted = _merge_softmaxes(top, total, weighted)
    index = batch_head * parts + part
    tl.store(sums + index * SIZE + channels, weighted, in_head)
    tl.store(tops + index, top)
    tl.store(totals + index, total)


@triton.jit
def _merge_softmaxes(tops, totals, sums):
    """Merges several running softmaxes, and returns the maximum score, the denominator and the weighted values."""
    top = tl.max(tops, 0)
    rescale = tl.exp(tops - top)
    return top, tl.sum(totals * rescale, 0), tl.sum(sums * rescale[:, None], 0)


@triton.jit
def _load_with_rope(
    head, channels, position, cos, sin, SIZE: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """Loads a query or key, and returns it with RoPE applied to its first ROTARY channels."""
    loaded = tl.load(head + channels, channels < SIZE, 0.0)
    if ROTARY > 0:
        apart = 1 if INTERLEAVED else ROTARY // 2  # the distance between the two channels of a pair
        rotary, is_first = channels < ROTARY, (channels // apart) % 2 == 0
        partners = tl.load(head + tl.where(is_first, channels + apart, channels - apart), rotary, 0.0).to(tl.float32)
        cosines = tl.load(cos + position * ROTARY + channels, rotary, 1.0)
        sines = tl.load(sin + position * ROTARY + channels, rotary, 0.0)
        loaded = (loaded.to(tl.float32) * cosines + tl.where(is_first, -partners, partners) * sines).to(loaded.dtype)
    return loaded


@triton.jit
def _compute_scores(dots, distances, scale, slope, dtype: tl.constexpr):
    """Returns the attention scores for these values of q.k, rounded at the same points as in prefill."""
    if slope is None:
        scores = (dots * scale).to(dtype).to(tl.float32)
    else:
        scores = (dots.to(dtype).to(tl.float32) - slope / scale * distances).to(dtype).to(tl.float32) * scale
    return scores


@triton.jit(do_not_specialize=["parts"])
def _join_parts(
    sums,
    tops,
    totals,
    context,
    parts,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Stores the context of one attention head, merged from the partial results of `_attend_to_part`."""
    wait_for_inputs(EARLY)
    batch_head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    index, used, in_head = batch_head * parts + tl.arange(0, PARTS), tl.arange(0, PARTS) < parts, channels < SIZE
    top, total = tl.load(tops + index, used, float("-inf")), tl.load(totals + index, used, 0.0)
    weighted = tl.load(sums + index[:, None] * SIZE + channels[None, :], used[:, None] & in_head[None, :], 0.0)
    _, total, weighted = _merge_softmaxes(top, total, weighted)
    tl.store(context + batch_head * SIZE + channels, (weighted / total).to(context.dtype.element_ty), in_head)
