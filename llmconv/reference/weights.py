"""Finds a model's weights in a checkpoint as `from_pretrained` would, through transformers' own conversion table."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from llmconv.reference.rounding import Casts, through


class StoredWeights:
    """Reads each parameter of `model` by its name in memory, from tensors under their names on disk."""

    def __init__(self, model: Any, keys: Iterable[str], read: Callable[[str], Tensor]) -> None:
        self._model, self._read = model, read
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        # For each parameter, the keys that it is made from, each with the pattern of the converter that takes it.
        self._stored: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._first_names: dict[str, str] = {}
        in_memory, prefix = model.state_dict(), model.base_model_prefix
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, in_memory)
            if name not in in_memory:  # a state dict that was saved by hand has the names in memory already
                name, pattern = rename_source_key(key, [], [], prefix, in_memory)
            # A converter that cuts one tensor into several is found under the first of them.
            first, *others = self._converters[pattern].target_patterns if pattern else [""]
            for part in (name, *(name.replace(first, other) for other in others)):
                self._stored[part].append((key, pattern))
                self._first_names[part] = name
        for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            for absent, present in (pair, pair[::-1]):
                self._stored[absent] = self._stored[absent] or self._stored[present]

    def keys(self, name: str) -> list[str]:
        """The stored tensors that a parameter is made from."""
        return [key for key, _ in self._stored[name]]

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """The parameter in its stored dtype, or one expert's part of it. Raises `LookupError` if it is not stored."""
        stored = self._stored[name]
        if not stored:
            raise LookupError(f"no stored tensor gives {name}")
        key, pattern = stored[0]
        if pattern is None:
            return self._read(key) if expert is None else self._read(key)[expert]
        converter = copy.deepcopy(self._converters[pattern])
        patterns = dict.fromkeys(pattern for _, pattern in stored)
        if expert is not None and len(stored) > len(patterns):  # each expert has keys of its own, in order
            stored, expert = [[entry for entry in stored if entry[1] == each][expert] for each in patterns], 0
        for key, pattern in stored:
            converter.add_tensor(name, key, pattern, partial(self._read, key))
        value = converter.convert(self._first_names[name], model=self._model, config=self._model.config)[name]
        value = value[0] if isinstance(value, list) else value
        return value if expert is None else value[expert]


@dataclass
class Experts:
    """Stands in for a stack of experts' matrices, and reads each one only while it is used."""

    read: Callable[[int], Tensor]
    casts: Casts = ()

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        return nn.Parameter(through(self.read(int(expert)), self.casts), requires_grad=False)
