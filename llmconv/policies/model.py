"""A model as a spec and a lazy tensor for each role."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from llmconv.policies.spec import Shape, Spec


@dataclass(frozen=True)
class Lazy:
    """A tensor that is read or computed each time it is asked for.

    `load(dtype)` gives stored values as they are stored, and rounds only the results of arithmetic to `dtype`.
    So a large rewritten matrix is never held in f32, and a slice is cast after it is cut.
    """

    shape: Shape
    dtype: torch.dtype  # of the stored tensor behind it
    origin: str  # that tensor's key, for messages
    load: Callable[[torch.dtype], Tensor]
    computed: bool = False  # made by arithmetic, and not only by moving values

    @staticmethod
    def stored(key: str, shape: Shape, dtype: torch.dtype, read: Callable[[], Tensor]) -> Lazy:
        return Lazy(shape, dtype, key, lambda _: read())

    @staticmethod
    def filled(shape: Shape, value: float, dtype: torch.dtype) -> Lazy:
        return Lazy(shape, dtype, "a constant", lambda _: torch.full(shape, value, dtype=dtype))

    def moved(self, move: Callable[[Tensor], Tensor], shape: Shape | None = None) -> Lazy:
        """The result of a function that only selects and reorders values."""
        return replace(self, shape=shape or self.shape, load=lambda dtype: move(self.load(dtype)))

    def transposed(self) -> Lazy:
        return self.moved(torch.t, self.shape[::-1])

    def block(self, index: int, count: int, dim: int = 0) -> Lazy:
        """One of `count` equal blocks along `dim`."""
        size = self.shape[dim] // count
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        return self.moved(lambda tensor: tensor.narrow(dim, index * size, size), shape)

    def rounded(self, dtype: torch.dtype) -> Lazy:
        return replace(self, dtype=dtype, load=lambda _: self.load(dtype).to(dtype))


def joined(parts: Sequence[Lazy], groups: int = 1) -> Lazy:
    """Stack rows. With `groups`, each part's first group of rows comes first, then each part's second, and so on."""

    def load(dtype: torch.dtype) -> Tensor:
        return torch.cat([part.load(dtype).unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)

    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    origin = ", ".join(dict.fromkeys(part.origin for part in parts))
    return Lazy(shape, parts[0].dtype, origin, load, any(part.computed for part in parts))


Roles = dict[str, Lazy]


@dataclass(frozen=True)
class Model:
    spec: Spec
    ends: Roles  # the roles of Spec.end_shapes
    layers: list[Roles]  # for each layer, the roles of Spec.layer_shapes

    def rounded(self, casts: Callable[[str], Sequence[torch.dtype]]) -> Model:
        """With each role's values passed through the dtypes that `casts` gives for it."""

        def rounded(roles: Roles) -> Roles:
            return {role: reduce(Lazy.rounded, casts(role), lazy) for role, lazy in roles.items()}

        return Model(self.spec, rounded(self.ends), [rounded(layer) for layer in self.layers])
