"""Tells the tokens for which two experts so nearly tie that rounding may pick either. That is no fault."""

import torch
from torch import Tensor

F32_TIE = 1e-4  # between two experts' logits
ROUNDINGS = 4  # a router rounds its logits, their exponentials and its shares before it ranks them


def tied(margin: Tensor, dtype: torch.dtype, drift: float = 0.0) -> Tensor:
    """Which tokens tie at this dtype. `drift` is how far rounding in earlier layers typically moves a margin."""
    return margin < max(F32_TIE, ROUNDINGS * (torch.finfo(dtype).eps + drift))


def excused(ties: Tensor, differs: Tensor) -> Tensor:
    """In one row, the tokens that tie, and those after one that visibly took another expert, which attend to it."""
    return ties | ((ties & differs).cumsum(0) > 0)
