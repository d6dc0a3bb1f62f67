"""Attention for one new token, in Triton, on the cache that DeepSpeed's kernels filled from the prompt.

DeepSpeed's own takes the cache's length as a launch argument, which a CUDA graph would freeze. This one reads all that
changes between steps and between sequences from GPU memory. It rounds queries, keys and scores as DeepSpeed's does.
"""
# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as its own types.

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmconv.emulation.attention import alibi_slopes, rotary_terms
from llmconv.policies.spec import Spec

# The fastest of a sweep on an H200, with heads of 128 and 256, batches of 1 and 8, and 200 and 2,000 tokens.
PROGRAMS = 1024  # enough to fill a GPU; where there are fewer heads in the batch, each one's keys are cut into parts
MOST_PARTS = 32
TILE = 2048  # the bytes of keys, and of values, that a program loads at a time
STAGES = 3  # tiles on their way from memory at once


class DecodeAttention:
    """Every layer's attention, for a model on one rank. Rows are padded on the left."""

    def __init__(self, spec: Spec, max_length: int, device: torch.device) -> None:
        self._spec, self._windows = spec, [min(window or max_length, max_length) for window in spec.windows]
        self._slot = torch.zeros(1, dtype=torch.int32, device=device)
        self._caches = torch.zeros(spec.layers, 3, dtype=torch.long, device=device)
        self._slopes = alibi_slopes(spec.heads).to(device) if spec.positions == "alibi" else None
        slots = torch.arange(max_length, device=device)
        self._cos_and_sin = rotary_terms(spec.rotary, slots) if spec.rotary else (None, None)

    def use(self, caches: list[tuple[Tensor, Tensor]]) -> None:
        """Selects each layer's keys and values: the start of a contiguous [rows, heads, slots, channels] each."""
        places = [(keys.data_ptr(), values.data_ptr(), keys.stride(1)) for keys, values in caches]
        self._caches.copy_(torch.tensor(places))

    def seek(self, slot: int) -> None:
        """Selects the slot of the token that comes next."""
        self._slot.fill_(slot)

    def __call__(self, layer: int, qkv: Tensor, padding: Tensor) -> Tensor:
        """Caches the token's keys and values, and returns its context. `padding` counts each row's padded slots."""
        spec, rotary, heads = self._spec, self._spec.rotary, len(qkv) * self._spec.heads
        parts, width = min(triton.cdiv(PROGRAMS, heads), MOST_PARTS), triton.next_power_of_2(spec.head_dim)
        sums = qkv.new_empty(heads, parts, spec.head_dim, dtype=torch.float32)
        tops, totals = sums.new_empty(heads, parts), sums.new_empty(heads, parts)
        context = qkv.new_empty(len(qkv), 1, spec.attention_width)
        _attend_to_part[heads, parts](
            *(qkv, self._caches, self._slot, padding, *self._cos_and_sin, self._slopes, sums, tops, totals),
            *(layer, spec.scales[layer], self._windows[layer]),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            SIZE=spec.head_dim,
            WIDTH=width,
            ROTARY=rotary.dim if rotary else 0,
            INTERLEAVED=bool(rotary and rotary.interleaved),
            BLOCK=max(1, TILE // (width * qkv.itemsize)),
            STAGES=STAGES,
            num_warps=1,
        )
        _join_parts[(heads,)](sums, tops, totals, context, parts, SIZE=spec.head_dim, WIDTH=width, PARTS=MOST_PARTS)
        return context


@triton.jit(do_not_specialize=["layer", "window"])
def _attend_to_part(
    qkv,
    caches,
    new_slot,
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
):
    """For one head's share of the keys: the top score, the total of exp(score - top), and the values summed by it."""
    own, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, head, group = own // HEADS, own % HEADS, HEADS // KV_HEADS
    dtype = qkv.dtype.element_ty
    channels = tl.arange(0, WIDTH)
    real = channels < SIZE
    slot = tl.load(new_slot)

    qkv += row * (HEADS + 2 * KV_HEADS) * SIZE
    if slopes is None:
        slope = None
        query_at, key_at = qkv + head * SIZE, qkv + (HEADS + head // group) * SIZE
        value_at = key_at + KV_HEADS * SIZE
    else:  # DeepSpeed's class for ALiBi keeps q, k and v together head by head
        slope = tl.load(slopes + head)
        query_at = qkv + 3 * head * SIZE
        key_at, value_at = query_at + SIZE, query_at + 2 * SIZE
    query = _rotated(query_at, channels, slot, cos, sin, SIZE, ROTARY, INTERLEAVED).to(tl.float32)
    key = _rotated(key_at, channels, slot, cos, sin, SIZE, ROTARY, INTERLEAVED)
    value = tl.load(value_at + channels, real, 0.0)

    # The cache repeats a group's keys and values for each of its heads. Only the first copy is read, and kept up.
    offset = tl.multiple_of(tl.load(caches + 3 * layer + 2), 8) * (own - head % group)
    keys = tl.multiple_of(tl.load(caches + 3 * layer).to(tl.pointer_type(dtype)), 16) + offset
    values = tl.multiple_of(tl.load(caches + 3 * layer + 1).to(tl.pointer_type(dtype)), 16) + offset
    writes = real & (part == 0) & (head % group == 0)
    tl.store(keys + slot * SIZE + channels, key, writes)
    tl.store(values + slot * SIZE + channels, value, writes)

    # Each place in a block keeps a running softmax of its own, so that the loop's threads seldom wait for each other.
    # All start from the new token's score, and one counts it. None reads its slot, which another may be writing.
    places = tl.arange(0, BLOCK)
    top = tl.zeros([BLOCK], tl.float32) + _scores(tl.sum(query * key.to(tl.float32), 0), 0, scale, slope, dtype)
    total = ((part == 0) & (places == 0)).to(tl.float32)
    weighted = total[:, None] * value.to(tl.float32)[None, :]
    first = tl.maximum(tl.load(padding + row).to(tl.int32), slot + 1 - window)
    for low in tl.range(first + part * BLOCK, slot, parts * BLOCK, num_stages=STAGES):
        slots = low + places
        at, held = slots[:, None] * SIZE + channels[None, :], (slots < slot)[:, None] & real[None, :]
        some_keys, some_values = tl.load(keys + at, held, 0.0), tl.load(values + at, held, 0.0)
        scores = _scores(tl.sum(query[None, :] * some_keys.to(tl.float32), 1), slot - slots, scale, slope, dtype)
        scores = tl.where(slots < slot, scores, float("-inf"))
        higher = tl.maximum(top, scores)
        weights, shrink = tl.exp(scores - higher), tl.exp(top - higher)
        total = total * shrink + weights
        weighted = weighted * shrink[:, None] + weights[:, None] * some_values.to(tl.float32)
        top = higher

    top, total, weighted = _merged(top, total, weighted)
    index = own * parts + part
    tl.store(sums + index * SIZE + channels, weighted, real)
    tl.store(tops + index, top)
    tl.store(totals + index, total)


@triton.jit
def _merged(tops, totals, sums):
    """Several running softmaxes as one."""
    top = tl.max(tops, 0)
    shrink = tl.exp(tops - top)
    return top, tl.sum(totals * shrink, 0), tl.sum(sums * shrink[:, None], 0)


@triton.jit
def _rotated(head, channels, slot, cos, sin, SIZE: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Loads a query or a key, with its first ROTARY channels rotated for this slot."""
    loaded = tl.load(head + channels, channels < SIZE, 0.0)
    if ROTARY > 0:
        apart = 1 if INTERLEAVED else ROTARY // 2  # the two channels of a pair
        rotary, leads = channels < ROTARY, channels // apart % 2 == 0
        partners = tl.load(head + tl.where(leads, channels + apart, channels - apart), rotary, 0.0).to(tl.float32)
        cosines = tl.load(cos + slot * ROTARY + channels, rotary, 1.0)
        sines = tl.load(sin + slot * ROTARY + channels, rotary, 0.0)
        loaded = (loaded.to(tl.float32) * cosines + tl.where(leads, -partners, partners) * sines).to(loaded.dtype)
    return loaded


@triton.jit
def _scores(products, distances, scale, slope, dtype: tl.constexpr):
    """The scores for these values of q.k, rounded where the prompt's are."""
    if slope is None:
        scores = (products * scale).to(dtype).to(tl.float32)
    else:
        scores = (products.to(dtype).to(tl.float32) - slope / scale * distances).to(dtype).to(tl.float32) * scale
    return scores


@triton.jit(do_not_specialize=["parts"])
def _join_parts(sums, tops, totals, context, parts, SIZE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    """One head's context, from what `_attend_to_part` left for each part of its keys."""
    own, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    index, used, real = own * parts + tl.arange(0, PARTS), tl.arange(0, PARTS) < parts, channels < SIZE
    top, total = tl.load(tops + index, used, float("-inf")), tl.load(totals + index, used, 0.0)
    weighted = tl.load(sums + index[:, None] * SIZE + channels[None, :], used[:, None] & real[None, :], 0.0)
    _, total, weighted = _merged(top, total, weighted)
    tl.store(context + own * SIZE + channels, (weighted / total).to(context.dtype.element_ty), real)
