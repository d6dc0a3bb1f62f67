"""The ways in which an honest artifact may differ from its source."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rounding:
    """The dtypes through which an artifact's weights pass."""

    linear: torch.dtype
    other: torch.dtype | None  # tables and norms; None where they stay as they are


@dataclass(frozen=True)
class Substitution:
    """The allowed approximations that the runtime makes."""

    tanh_gelu: bool = False
    eps: float | None = None

    def __bool__(self) -> bool:
        return self.tanh_gelu or self.eps is not None


EXACT = Substitution()
