"""Matrix products as an accelerator does them, on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from llmconv.products import product

_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, torch.bmm, torch.baddbmm, Tensor.baddbmm}


class WideProducts(TorchFunctionMode):
    """Sums each product in f32, which on a CPU is also far faster than half precision.

    A product with weights is rounded once, to their dtype. Attention's own products stay in f32, as in a server's
    fused kernel. With `watch`, `peak` is the largest value that went into or came out of a product with weights.
    """

    def __init__(self, watch: bool = False) -> None:
        super().__init__()
        self.watch, self.peak = watch, 0.0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and args[1].dim() == 2:
            return self._by_weights(args[0], args[1].T, args[2] if args[2:] else kwargs.get("bias"))
        if func is torch.addmm and not kwargs:
            return self._by_weights(args[1], args[2], args[0])
        if func not in _PRODUCTS:
            return func(*args, **kwargs)
        if len(args) == 2 and (args[1].dim() == 2 or isinstance(args[1], torch.nn.Parameter)):
            return self._by_weights(args[0], args[1], None)
        return func(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})

    def _by_weights(self, values: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        result = product(values.to(matrix.dtype).float(), matrix)
        if bias is not None:
            result += bias
        if self.watch and result.numel():
            self.peak = max(self.peak, float(values.abs().max()), float(result.abs().max()))
        return result.to(matrix.dtype)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
