"""Splits MoE experts that were saved stacked, in transformers 5's in-memory layout, into their usual keys."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from llmconv.report import Finding
from llmconv.source.skeleton import Skeleton
from llmconv.source.weights.cleanup import Tensors
from llmconv.source.weights.tensors import SourceTensor

MAX_EXPERTS = 2**11  # in one stored stack
MAX_MATRICES = 2**17  # in all stacks together. A config with more is refused later, without listing each key
_STACKED_EXPERTS_KEY = re.compile(r"experts\.(gate_up|up|down)_proj$")


class KeepViews(TorchFunctionMode):
    """Makes `contiguous`, `clone` and a `stack` of one tensor return a view of their input instead of a copy."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and len(args) == len(args[0]) == 1:
            return args[0][0].unsqueeze(kwargs.get("dim", 0))
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs)


def unstack_experts(tensors: Tensors, config: Any) -> tuple[Tensors, list[Finding]]:
    """Returns the tensors as `save_pretrained` would have written them, each as a view of a stored tensor.

    No values are read. transformers' weight conversions run on meta tensors, which gives each view's offset in the
    file.
    """
    if not any(map(_STACKED_EXPERTS_KEY.search, tensors)):
        return tensors, []
    skeleton = Skeleton(config, torch.float32)
    if sum(len(stack) for name, stack in skeleton.tensors.items() if _STACKED_EXPERTS_KEY.search(name)) > MAX_MATRICES:
        return tensors, []
    result: Tensors = {}
    for key, tensor in tensors.items():
        in_memory = skeleton.name_of(key) in skeleton.tensors and not skeleton.is_converted(key)
        parts = (
            _split_stack(skeleton, skeleton.name_of(key), tensor) if in_memory and key not in skeleton.shapes else {}
        )
        # If a new key collides with another key, the stacked key is kept, so that a later check refuses it by name.
        if parts and not any(part in tensors or part in result for part in parts):
            result |= parts
        else:
            result[key] = tensor
    split_keys = tensors.keys() - result.keys()
    if not any(map(_STACKED_EXPERTS_KEY.search, split_keys)):  # this family saves them in stacks
        return tensors, []
    message = (
        "The MoE experts were saved fused, in transformers 5's in-memory layout. llmconv split them into the keys "
        "that save_pretrained() writes by default."
    )
    return result, [Finding(code="experts-unfused", severity="info", message=message)]


def _split_stack(skeleton: Skeleton, name: str, tensor: SourceTensor) -> Tensors:
    """Returns the views of one stacked tensor, or {} if saving it takes more than slicing, transposing and renaming."""
    # The tuples are compared in order, so the first dimension, the number of experts, decides.
    if len(tensor.shape) != skeleton.tensors[name].dim() or tensor.shape[:-2] > (MAX_EXPERTS,):
        return {}
    return {key: tensor.view_like(part) for key, part in find_saved_views(skeleton, name, tensor.to_meta()).items()}


def find_saved_views(skeleton: Skeleton, name: str, whole: Tensor) -> dict[str, Tensor]:
    """Returns the view of the meta tensor `whole` that each saved key has, or {} if a key's tensor is not a view."""
    with KeepViews():
        parts = skeleton.saved({name: whole})
    return parts if all(part is whole or part._base is whole for part in parts.values()) else {}


def locate_matrix(stack: Tensor, matrix: Tensor) -> tuple[int, slice, slice, bool]:
    """Returns the expert, rows and columns of a view of the contiguous `stack`, and whether the view is transposed."""
    _, height, width = stack.shape
    expert, offset = divmod(int(matrix.storage_offset()), height * width)
    first_row, first_column = divmod(offset, width)
    is_flipped = matrix.stride(0) < matrix.stride(1)
    upright = matrix.T if is_flipped else matrix
    row_step, column_step = upright.stride(0) // width, upright.stride(1)
    rows = slice(first_row, first_row + upright.shape[0] * row_step, row_step)
    columns = slice(first_column, first_column + upright.shape[1] * column_step, column_step)
    return expert, rows, columns, is_flipped


def convert_to_views(whole: Tensor, key: str, old: Skeleton, new: Skeleton, name: str) -> dict[str, Tensor]:
    """Returns what `new` saves for its tensor `name`, which `old` loads from `key`, as views of the meta `whole`.

    Returns {} if that takes other keys too, or more than slicing and transposing.
    """
    if name not in new.tensors or whole.dim() != new.tensors[name].dim():
        return {}
    with KeepViews():
        loaded = old.convert(key, whole)
        parts = new.saved({name: loaded}) if loaded.shape == new.tensors[name].shape else {}
    return parts if all(part is whole or part._base is whole for part in parts.values()) else {}
