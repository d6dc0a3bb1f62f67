"""The ways in which a correct artifact may differ from its source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce

import torch

Casts = tuple[torch.dtype, ...]
# For each checkpoint key, a function that quantizes its [out, in] matrix and returns the decoded weights in fp32.
RowRounding = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]


@dataclass(frozen=True)
class Rounding:
    """The dtypes that each kind of weight is cast to on its way into the runtime, in order."""

    linear: Casts
    head: Casts
    embedding: Casts = ()
    other: Casts = ()  # the position embeddings and the norms
    quantized: RowRounding = field(default_factory=dict)  # replaces the casts of these matrices


UNROUNDED = Rounding(linear=(), head=())


def apply_casts(tensor: torch.Tensor, casts: Casts) -> torch.Tensor:
    """Casts a tensor to each dtype in turn."""
    return reduce(torch.Tensor.to, casts, tensor)


@dataclass(frozen=True)
class Substitution:
    """The allowed approximations that the runtime makes."""

    tanh_gelu: bool = False  # the tanh approximation replaces exact GELU
    exact_gelu: bool = False  # exact GELU replaces the tanh approximation
    eps: float | None = None  # a fixed epsilon that replaces the epsilon of each LayerNorm

    def __bool__(self) -> bool:
        return self.tanh_gelu or self.exact_gelu or self.eps is not None


EXACT = Substitution()
