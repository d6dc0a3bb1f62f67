"""Runs transformers' code in half precision, with its matrix products done in f32 and rounded."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STORED = {F.linear, torch.addmm, F.layer_norm}
_ATTENTION = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.baddbmm, Tensor.baddbmm}


class HalfMode(TorchFunctionMode):
    """Weights stay f32 tensors that hold half values. Scores are rounded once, scaled, and only with `half_scores`."""

    def __init__(self, dtype: torch.dtype, half_scores: bool) -> None:
        super().__init__()
        self.dtype, self.half_scores = dtype, half_scores

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        def prepared(value: Any) -> Any:
            if not isinstance(value, Tensor) or isinstance(value, torch.nn.Parameter):
                return value
            return value.to(self.dtype).float()

        kwargs = kwargs or {}
        if func in _STORED or func in _ATTENTION:
            result = func(*map(prepared, args), **{name: prepared(value) for name, value in kwargs.items()})
            return result.to(self.dtype) if func in _STORED else result
        if func is F.softmax and self.half_scores:
            args = (prepared(args[0]), *args[1:])
        return func(*args, **kwargs)
