"""Dtype names as torch dtypes."""

import torch

from llmconv.options import Dtype

TORCH_DTYPES: dict[Dtype, torch.dtype] = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
F16_MAX = torch.finfo(torch.float16).max


def long_name(dtype: torch.dtype) -> str:
    """The spelling in config files, such as `float16`."""
    return str(dtype).removeprefix("torch.")


def short_name(dtype: torch.dtype) -> str:
    """The spelling on the command line, such as `f16`."""
    return next((name for name, known in TORCH_DTYPES.items() if known == dtype), long_name(dtype))
