"""Shards a model into rank files, lazily. The tensors equal the output of AWS's sharder wherever that works."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llmconv.convert.plan import BATCH_OUTPUTS, Name, Output, WeightFile, format_slice_key
from llmconv.convert.rewrites import compute_mean_row
from llmconv.policies.model import Decode, Lazy, Model, concat_rows
from llmconv.policies.roles import Shape, get_role_place
from llmconv.report import Place
from llmconv.targets.nxd.classes import NxdClass
from llmconv.targets.nxd.layout import (
    DOWN,
    GATE_UP,
    RANK_KEY,
    HeadOrder,
    Layout,
    add_layer_prefix,
    get_scale_key,
    get_shard_axis,
    get_weight_key,
    is_stacked,
    rank_file,
)


def plan_rank_files(model: Model, layout: Layout, model_class: NxdClass, dtype: torch.dtype) -> list[WeightFile]:
    """Returns one file per rank. `layout.spec` may have a padded vocabulary or expert intermediate size.

    The model may be quantized. Its codes and scales keep their dtypes.
    """
    files = [WeightFile(rank_file(rank), "ranks", []) for rank in range(layout.tp_size)]
    reads = _SharedReads(layout.tp_size)

    def add(key: str, place: Place, shards: list[Lazy], stack: str | None = None) -> None:
        for rank, (file, shard) in enumerate(zip(files, shards, strict=True)):
            is_quantized = shard.dtype.itemsize == 1 or (stack or key).endswith(".scale")
            stored_dtype = dtype if shard.dtype.is_floating_point and not is_quantized else shard.dtype
            file.outputs.append(Output(Name(key, rank), place, shard, stored_dtype, stack))

    def make_rank_indices() -> list[Lazy]:
        return [Lazy.filled((1,), rank, torch.int32) for rank in range(layout.tp_size)]

    add(RANK_KEY, Place(stage="embedding"), make_rank_indices())
    for (layer, role), lazy in model.tensors_by_label().items():
        if not is_stacked(role):
            place = get_role_place(role, layer)
            add(get_weight_key(role, layer), place, _shard_role(role, reads.shared(lazy, place), layout))
    for layer, roles in enumerate(model.layers):
        attention, mlp = Place(stage="attention", layer=layer), Place(stage="mlp", layer=layer)
        for key in model_class.rank_keys:
            add(add_layer_prefix(layer, key), mlp if key.startswith("mlp.") else attention, make_rank_indices())
        stacks = {GATE_UP: ["gate.weight", "up.weight"], DOWN: ["down.weight"]}
        if "expert0_down.scale" in roles:
            stacks |= {get_scale_key(key): list(map(get_scale_key, parts)) for key, parts in stacks.items()}
        for key, parts in stacks.items():
            stack = add_layer_prefix(layer, key)
            for number in range(model.spec.experts):
                matrices = [roles[f"expert{number}_{part}"] for part in parts]
                # A quantized source is not cached, because each rank decodes only its shard.
                matrices = [each if isinstance(each.load, Decode) else reads.shared(each, mlp) for each in matrices]
                add(format_slice_key(stack, number), mlp, _shard_expert(f"expert0_{parts[0]}", matrices, layout), stack)
    return files


def _shard_expert(role: str, matrices: list[Lazy], layout: Layout) -> list[Lazy]:
    """Returns each rank's shards of an expert's matrices, concatenated and transposed. All are sharded like `role`."""
    axis, shape = get_shard_axis(role), layout.rank_shape(role, matrices[0].shape)

    def load(rank: int, dtype: torch.dtype) -> Tensor:
        # The shards are described only now, because a plan can have a million of them.
        shards = matrices
        if axis is not None:
            shards = [matrix.moved(partial(_slice_and_pad, axis, rank, shape), shape) for matrix in matrices]
        tensors = [shard.load(dtype) for shard in shards]
        return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).t()

    joined, rank_shape = concat_rows(matrices), (len(matrices) * shape[0], *shape[1:])[::-1]
    return [joined.with_load(partial(load, rank), rank_shape) for rank in range(layout.tp_size)]


def _shard_role(role: str, whole: Lazy, layout: Layout) -> list[Lazy]:
    """Returns each rank's shard of a role."""
    axis, shape = get_shard_axis(role), layout.rank_shape(role, whole.shape)
    if axis is None:
        return [whole] * layout.tp_size
    if head_order := layout.get_head_order(role):
        count = layout.shard_size(len(head_order))
        heads_by_rank = (head_order[rank * count : (rank + 1) * count] for rank in range(layout.tp_size))
        return [whole.moved(partial(_select_heads, axis, layout.spec.head_dim, each), shape) for each in heads_by_rank]
    if role == "embed.weight":  # sharded by columns, so every rank has a row for each token, padding included
        shape = (layout.spec.vocab, shape[1])
    shards = [whole.moved(partial(_slice_and_pad, axis, rank, shape), shape) for rank in range(layout.tp_size)]
    if role == "head.weight" and layout.spec.vocab > whole.shape[0]:
        first_padded_rank = whole.shape[0] // shape[0]
        shards[first_padded_rank:] = [
            _pad_with_mean_rows(whole, rank, shape) for rank in range(first_padded_rank, layout.tp_size)
        ]
    return shards


def _select_heads(axis: int, size: int, head_order: HeadOrder, whole: Tensor) -> Tensor:
    """Returns the attention heads in `head_order`, concatenated along `axis`. None gives a head of zeros."""
    first = head_order[0]
    if first is not None and head_order == list(range(first, first + len(head_order))):
        return whole.narrow(axis, first * size, len(head_order) * size)
    heads = whole.split(size, axis)
    return torch.cat([torch.zeros_like(heads[0]) if index is None else heads[index] for index in head_order], axis)


def _slice_and_pad(axis: int, rank: int, shape: Shape, whole: Tensor) -> Tensor:
    """Returns one rank's slice along `axis`, padded with zeros to `shape`."""
    block = whole[(slice(None),) * axis + (slice(rank * shape[axis], (rank + 1) * shape[axis]),)]
    if block.shape == shape:
        return block
    missing = [needed - found for needed, found in zip(shape, block.shape, strict=True)]
    return F.pad(block, [side for count in reversed(missing) for side in (0, count)])


def _pad_with_mean_rows(lm_head: Lazy, rank: int, shape: Shape) -> Lazy:
    """Returns one rank's rows of lm_head, padded with the mean row of lm_head."""

    def load(dtype: torch.dtype) -> Tensor:
        whole = lm_head.load(dtype)
        rows = whole[rank * shape[0] : (rank + 1) * shape[0]]
        # Do not downcast to `dtype` here, so that the writer can still detect a value that overflows.
        promoted_dtype = torch.promote_types(whole.dtype, dtype)
        padding = compute_mean_row(whole).to(promoted_dtype).expand(shape[0] - len(rows), -1)
        return torch.cat([rows.to(promoted_dtype), padding])

    return replace(lm_head, shape=shape, load=load)


class _SharedReads:
    """Caches a tensor so that it is read or computed once for all ranks.

    The tensor stays cached until every rank has read it, or until two other stages have been requested. One other
    stage is not enough, because two threads overlap where a stage ends.
    The emulator reads one rank at a time, so the cache has a limit: it would otherwise keep every merged expert.
    """

    MAX_TENSORS = 2 * BATCH_OUTPUTS  # the writer gives each rank a batch, and an output joins up to two matrices

    def __init__(self, tp_size: int) -> None:
        self._tp_size, self._lock = tp_size, threading.Lock()
        self._places: list[Place] = []  # the two that were requested last, with the latest at the end
        self._cache: dict[tuple[object, torch.dtype], tuple[Tensor, int, Place]] = {}

    def shared(self, lazy: Lazy, place: Place) -> Lazy:
        return lazy.with_load(partial(self._load, lazy.load, place))

    def _load(self, load: Callable[[torch.dtype], Tensor], place: Place, dtype: torch.dtype) -> Tensor:
        with self._lock:
            if place not in self._places[-1:]:
                self._places = [*self._places[-1:], place]
                self._cache = {key: entry for key, entry in self._cache.items() if entry[2] in self._places}
            cached = self._cache.pop((load, dtype), None)
            tensor, reads_left = cached[:2] if cached else (load(dtype), self._tp_size)
            if reads_left > 1:
                self._cache[load, dtype] = tensor, reads_left - 1, place
            if len(self._cache) > self.MAX_TENSORS:
                del self._cache[next(iter(self._cache))]  # the oldest
            return tensor
