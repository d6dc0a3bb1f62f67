"""Represents a model as a spec plus one lazily loaded tensor for each role."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from llmconv.adapters.merge import Merge, StackMerge
from llmconv.policies.roles import (
    Shape,
    get_shard_axis,
    layer_shapes,
    non_layer_shapes,
)
from llmconv.policies.spec import Spec
from llmconv.source.weights.tensors import Select
from llmconv.system.buffers import allocate

Label = tuple[int | None, str]  # (layer index, role); the index is None outside the layers


@dataclass(frozen=True)
class Decode:
    """Loads a quantized tensor, decoding only the part that `select` keeps."""

    read_part: Callable[[Select, torch.dtype], Tensor]  # as `Checkpoint.read_part` does for this tensor's key
    select: Select = lambda whole: whole

    def __call__(self, dtype: torch.dtype) -> Tensor:
        return self.read_part(self.select, dtype)

    def moved(self, move: Select) -> Decode:
        return Decode(self.read_part, lambda whole: move(self.select(whole)))


@dataclass(frozen=True)
class Lazy:
    """A tensor that is read or computed again on every call to `load`.

    `load(dtype)` returns stored values in their stored dtype, and rounds only computed values to `dtype`. As a result,
    a large rewritten matrix is never kept in fp32, and a shard is sliced before it is cast. Quantized values are
    rounded to `dtype` too, but are not `computed`: the checks treat them as if they were stored in fp32.
    """

    shape: Shape
    dtype: torch.dtype  # of the underlying checkpoint tensor; if that is quantized, of the unquantized tensors
    origin: str  # the key of the underlying checkpoint tensor, for messages
    load: Callable[[torch.dtype], Tensor]
    computed: bool = False  # True if arithmetic produced the values, False if they were only selected or reordered
    # The source roles that this tensor was built from; empty until the model is labeled.
    sources: frozenset[Label] = frozenset()

    @staticmethod
    def stored(key: str, shape: Shape, dtype: torch.dtype, read: Callable[[], Tensor]) -> Lazy:
        """Returns a lazy tensor that calls `read` to load its values from a file."""
        return Lazy(shape, dtype, key, lambda _: read())

    @staticmethod
    def filled(shape: Shape, value: float, dtype: torch.dtype) -> Lazy:
        """Returns a lazy tensor in which every element is `value`."""
        return Lazy(shape, dtype, "a constant", lambda _: torch.full(shape, value, dtype=dtype))

    def moved(self, move: Callable[[Tensor], Tensor], shape: Shape | None = None) -> Lazy:
        """Returns this tensor with `move` applied lazily. `move` may only select and reorder values."""
        load = self.load.moved(move) if isinstance(self.load, Decode) else lambda dtype: move(self.load(dtype))
        return self.with_load(load, shape)

    def with_load(self, load: Callable[[torch.dtype], Tensor], shape: Shape | None = None) -> Lazy:
        """Returns this tensor with another `load`. It is several times as fast as `dataclasses.replace`."""
        return Lazy(shape or self.shape, self.dtype, self.origin, load, self.computed, self.sources)

    def transposed(self) -> Lazy:
        """Returns the transpose of this matrix."""
        return self.moved(torch.t, self.shape[::-1])

    def block(self, index: int, count: int, dim: int = 0) -> Lazy:
        """Splits this tensor into `count` equal blocks along `dim`, and returns the block at `index`."""
        size = self.shape[dim] // count
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        if isinstance(self.load, Merge):  # merge the adapter into this block only
            return replace(self, shape=shape, load=self.load.narrowed(dim, index * size, size))
        return self.moved(lambda tensor: tensor.narrow(dim, index * size, size), shape)

    def select_expert(self, index: int) -> Lazy:
        """Returns one expert's tensor from this stack."""
        if isinstance(self.load, StackMerge):  # merge the adapter into this expert only
            return replace(self, shape=self.shape[1:], load=self.load.experts[index])
        return self.moved(lambda stack: stack[index], self.shape[1:])

    def made_from(self, *others: Lazy) -> Lazy:
        """Returns this tensor with the sources of `others` added.

        A rewrite must call this for every role that it folds into another tensor.
        """
        return replace(self, sources=self.sources.union(*(other.sources for other in others)))

    def shard(self, role: str, rank: int, tp_size: int) -> Lazy:
        """Returns the shard for `rank`, split along the tensor-parallel axis of `role`."""
        axis = get_shard_axis(role)
        return self if axis is None else self.block(rank, tp_size, axis)

    def rounded(self, dtype: torch.dtype) -> Lazy:
        """Returns this tensor rounded to `dtype`."""
        return replace(self, dtype=dtype, load=lambda _: self.load(dtype).to(dtype))


def concat_rows(parts: Sequence[Lazy], groups: int = 1) -> Lazy:
    """Concatenates `parts` along dim 0.

    With `groups`, the parts are interleaved: the first group of rows of every part, then the second group, and so on.
    """

    def load(dtype: torch.dtype) -> Tensor:
        loaded = [part.load(dtype).unflatten(0, (groups, -1)) for part in parts]
        joined_shape = (groups, sum(each.shape[1] for each in loaded), *loaded[0].shape[2:])
        result = allocate(joined_shape, reduce(torch.promote_types, {each.dtype for each in loaded}))
        return torch.cat(loaded, 1, out=result).flatten(0, 1)

    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    origin = ", ".join(dict.fromkeys(part.origin for part in parts))
    sources = frozenset().union(*(part.sources for part in parts))
    return Lazy(shape, parts[0].dtype, origin, load, any(part.computed for part in parts), sources)


Roles = dict[str, Lazy]


@dataclass(frozen=True)
class Model:
    """A spec and the weights that the spec requires."""

    spec: Spec
    non_layer: Roles  # the roles in `non_layer_shapes(spec)`
    layers: list[Roles]  # for each layer, the roles in `layer_shapes(spec)`

    @staticmethod
    def blank(spec: Spec, layers: int) -> Model:
        """Returns a model of zero-filled placeholders, for the non-layer roles and the first `layers` layers."""

        def zeros(shapes: dict[str, Shape]) -> Roles:
            return {role: Lazy.filled(shape, 0, torch.float32) for role, shape in shapes.items()}

        return Model(spec, zeros(non_layer_shapes(spec)), [zeros(layer_shapes(spec)) for _ in range(layers)])

    def tensors_by_label(self) -> dict[Label, Lazy]:
        """Returns every tensor of the model, keyed by (layer index, role)."""
        sections: list[tuple[int | None, Roles]] = [(None, self.non_layer), *enumerate(self.layers)]
        return {(layer, role): lazy for layer, roles in sections for role, lazy in roles.items()}

    def labelled(self) -> Model:
        """Returns a copy in which each tensor records its role, for the check that a plan uses every role."""
        marked: dict[int, Lazy] = {}  # keyed by id(), so that a tied lm_head and the embedding stay one object
        for label, lazy in self.tensors_by_label().items():
            so_far = marked[id(lazy)].sources if id(lazy) in marked else frozenset()
            marked[id(lazy)] = replace(lazy, sources=so_far | {label})

        def relabel(roles: Roles) -> Roles:
            return {role: marked[id(lazy)] for role, lazy in roles.items()}

        return Model(self.spec, relabel(self.non_layer), [relabel(layer) for layer in self.layers])

    def rounded(self, casts: Callable[[str], Sequence[torch.dtype]]) -> Model:
        """Returns a copy with each role rounded through the dtypes in `casts(role)`, in order.

        Computed tensors, such as a matrix with a merged adapter, are not rounded.
        """

        def round_roles(roles: Roles) -> Roles:
            return {
                role: lazy if lazy.computed else reduce(Lazy.rounded, casts(role), lazy) for role, lazy in roles.items()
            }

        return Model(self.spec, round_roles(self.non_layer), [round_roles(layer) for layer in self.layers])
