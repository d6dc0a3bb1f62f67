"""Finds a model's weights in a checkpoint as `from_pretrained` does, using transformers' weight conversions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llmconv.reference.rounding import Casts, RowRounding, apply_casts
from llmconv.source.weights.experts import KeepViews
from llmconv.transformers_compat import WeightConversions, get_tied_weights, sort_keys_for_loading

EXPERT_CACHE_SHARE = 0.25  # of the GPU's free memory


class StoredWeights:
    """Reads each parameter of `model` by its name, from the checkpoint tensors that it is built from."""

    def __init__(self, model: Any, keys: Iterable[str], read: Callable[[str], Tensor]) -> None:
        self._read, self._conversions = read, WeightConversions(model, model.state_dict())
        # For each parameter, its checkpoint keys, each with the pattern of the converter that handles it.
        self._stored: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._first_names: dict[str, str] = {}
        self._by_pattern: dict[str, list[list[tuple[str, str | None]]]] = {}  # the entries of `_stored`, grouped
        for key in sort_keys_for_loading(keys):
            name, pattern = self._conversions.find_destination(key)
            # If a converter splits one tensor into several parameters, it is listed under the first.
            first, *others = self._conversions.get_target_patterns(pattern) if pattern else [""]
            for part in (name, *(name.replace(first, other) for other in others)):
                self._stored[part].append((key, pattern))
                self._first_names[part] = name
        # The checkpoint may store either weight of a tied pair.
        for pair in get_tied_weights(model).items():
            for absent, present in (pair, pair[::-1]):
                self._stored[absent] = self._stored[absent] or self._stored[present]

    def keys(self, name: str) -> list[str]:
        """Returns the keys of the checkpoint tensors that a parameter is built from."""
        return [key for key, _ in self._stored[name]]

    def find_row_rounding(self, name: str, quantized: RowRounding) -> Callable[[Tensor], Tensor] | None:
        """Returns the function that quantizes and decodes a parameter, or None if the parameter is not quantized."""
        return next((quantized[key] for key in self.keys(name) if key in quantized), None)

    def read(self, name: str, expert: int | None = None, device: torch.device | None = None) -> Tensor:
        """Returns a parameter, or one expert's slice, in its stored dtype. Raises `LookupError` if it is missing.

        If `device` is given, the checkpoint's tensors are moved there before they are joined.
        """

        def read(key: str) -> Tensor:
            return self._read(key) if device is None else self._read(key).to(device)

        stored = self._stored[name]
        if not stored:
            raise LookupError(f"the checkpoint has no tensor for {name}")
        key, pattern = stored[0]
        if pattern is None:
            return read(key) if expert is None else read(key)[expert]
        if expert is None:
            return self._conversions.convert_tensors(name, self._first_names[name], stored, read)
        if len(stored) > len(groups := self._group_by_pattern(name)):  # one key per expert
            stored, expert = [group[expert] for group in groups], 0
        tensors = {key: read(key) for key, _ in stored}  # outside `KeepViews`, because a decoder needs its copies
        with KeepViews():  # stacking or transposing would copy the experts
            stack = self._conversions.convert_tensors(name, self._first_names[name], stored, tensors.__getitem__)
        return stack[expert].contiguous()

    def is_identical(self, other: "StoredWeights", name: str) -> bool:
        """Returns whether both build a parameter by the same conversion, from tensors that have the same bits."""
        ours, theirs = self._stored[name], other._stored[name]
        return [pattern for _, pattern in ours] == [pattern for _, pattern in theirs] and all(
            have_same_bits(self._read(key), other._read(other_key))
            for (key, _), (other_key, _) in zip(ours, theirs, strict=True)
        )

    def _group_by_pattern(self, name: str) -> list[list[tuple[str, str | None]]]:
        if name not in self._by_pattern:
            groups = defaultdict(list)
            for key, pattern in self._stored[name]:
                groups[pattern].append((key, pattern))
            self._by_pattern[name] = list(groups.values())
        return self._by_pattern[name]


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors have the same dtype, shape and bits."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    in_long_words = all(each.nbytes % 8 == each.storage_offset() == 0 < each.numel() for each in (first, second))
    word = torch.int64 if in_long_words else torch.uint8  # long words are compared several times faster
    return torch.equal(first.flatten().view(word), second.flatten().view(word))


@dataclass
class WeightCache:
    """Keeps the first weights that are read, up to `room` bytes, so that later sweeps need not read them again."""

    room: int = 0
    _weights: dict[Hashable, Tensor] = field(default_factory=dict)

    @staticmethod
    def for_experts(device: torch.device) -> "WeightCache":
        """Returns the cache for one layer's experts. Only a GPU has room, since copying to it is the slow part."""
        return WeightCache(int(EXPERT_CACHE_SHARE * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 0)

    def get(self, key: Hashable, read: Callable[[], Tensor]) -> Tensor:
        """Returns the weight that is kept under `key`, or else reads it."""
        if key in self._weights:
            return self._weights[key]
        weight = read()
        if weight.nbytes <= self.room:
            self._weights[key], self.room = weight, self.room - weight.nbytes
        return weight

    def clear(self) -> None:
        """Frees the weights, and keeps no more."""
        self._weights, self.room = {}, 0


@dataclass
class Experts:
    """A lazy replacement for a stacked tensor of MoE experts. It reads an expert only when it is indexed."""

    read: Callable[[int], Tensor]
    casts: Casts = ()
    round_rows: Callable[[Tensor], Tensor] | None = None  # quantizes and decodes an expert before the casts
    make_parameter: Callable[[Tensor], Tensor] = field(default=partial(nn.Parameter, requires_grad=False))

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        matrix = self.read(int(expert))
        if self.round_rows:
            matrix = self.round_rows(matrix)
        return self.make_parameter(apply_casts(matrix, self.casts))
