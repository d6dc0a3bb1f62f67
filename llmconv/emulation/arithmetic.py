"""Emulates fp16 and bf16 by rounding the results of fp32 operations.

On a CPU, this is 7 to 70 times faster than native fp16 or bf16.
"""

from collections.abc import Callable, Hashable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llmconv.numerics import matmul_f32, matmul_rounded
from llmconv.reference.batching import MIN_BATCHED_ELEMENTS, call_batched

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_erf": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class Arithmetic:
    """Rounds to `dtype` wherever the runtime stores a result. The tensors themselves stay in fp32."""

    def __init__(self, dtype: torch.dtype, *, tf32: bool = False, watch: bool = False) -> None:
        self.dtype, self.tf32, self.watch = dtype, tf32, watch
        self.peak = 0.0  # with `watch`, the largest magnitude that was stored

    @property
    def batching_key(self) -> Hashable:
        """The key under which passes share a call. With `watch` it is unique, so no other pass can raise `peak`."""
        return self if self.watch else (self.dtype, self.tf32)

    def round(self, values: Tensor) -> Tensor:
        """Returns `values` rounded to the dtype. With `watch`, also updates `peak`."""
        if self.watch and values.numel():
            low, high = torch.aminmax(values)
            self.peak = max(self.peak, -float(low), float(high))
        return self.round_unwatched(values)

    def round_unwatched(self, values: Tensor) -> Tensor:
        """Rounds without updating `peak`, for values that are tracked elsewhere, such as attention scores."""
        return values.to(self.dtype).float()

    def constant(self, value: float) -> float:
        """Returns the nearest value that the dtype can represent."""
        return float(torch.tensor(value).to(self.dtype))

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiplies two matrices in fp32, and does not round the result. `right` may be in its stored dtype."""
        if self.tf32:
            return matmul_f32(_round_to_tf32(left), _round_to_tf32(right.float()))
        return _multiply_batched(matmul_f32, left, right)

    def linear(self, values: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiplies by `matrix` [in, out], rounds, and then adds the bias and rounds again."""
        if self.tf32 or self.dtype != torch.bfloat16:  # `peak` needs the value from before an overflow
            result = self.round(self.matmul(values, matrix))
        else:
            result = self.round(_multiply_batched(_matmul_bf16, values, matrix))
        return result if bias is None else self.round(result + bias)


_matmul_bf16 = partial(matmul_rounded, dtype=torch.bfloat16)


def _multiply_batched(multiply: Callable[[Tensor, Tensor], Tensor], values: Tensor, matrix: Tensor) -> Tensor:
    """Returns `multiply(values, matrix)`. The passes of `run_together` share one call for a large matrix."""
    if matrix.dim() != 2 or matrix.numel() < MIN_BATCHED_ELEMENTS:
        return multiply(values, matrix)
    key = multiply, matrix.data_ptr(), matrix.shape, matrix.stride(), matrix.dtype
    rows = call_batched(key, lambda rows: multiply(rows, matrix), values.flatten(0, -2))
    return rows.unflatten(0, values.shape[:-1])


def _round_to_tf32(values: Tensor) -> Tensor:
    """Rounds the mantissa to ten bits, as tensor cores do in TF32 mode."""
    # fp32 has 13 more mantissa bits. Add half of their range, and then clear them.
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def apply_norm(values: Tensor, kind: str, eps: float, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Applies LayerNorm or RMSNorm in fp32."""
    if kind == "layer":
        return F.layer_norm(values, values.shape[-1:], weight, bias, eps)
    scaled = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    return scaled if weight is None else scaled * weight


def activate(values: Tensor, name: str) -> Tensor:
    return _ACTIVATIONS[name](values)


def lm_head_matmul(hidden: Tensor, head: Tensor) -> Tensor:
    """Returns fp32 logits. The lm_head matrix `head` is [vocab, width] and stays in its stored dtype."""
    return matmul_f32(hidden, head.T)
