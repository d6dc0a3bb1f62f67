"""Finds a model's weights in a checkpoint as `from_pretrained` would, through transformers' own conversion table."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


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
        in_memory, prefix = model.state_dict(), model.base_model_prefix
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, in_memory)
            if name not in in_memory:  # a state dict that was saved by hand has the names in memory already
                name, pattern = rename_source_key(key, [], [], prefix, in_memory)
            self._stored[name].append((key, pattern))
        for pair in model.get_expanded_tied_weights_keys().items():
            for absent, present in (pair, pair[::-1]):
                self._stored[absent] = self._stored[absent] or self._stored[present]

    def keys(self, name: str) -> list[str]:
        """The stored tensors that a parameter is made from."""
        return [key for key, _ in self._stored[name]]

    def read(self, name: str) -> Tensor:
        """The parameter, in its stored dtype. Raises `LookupError` if the checkpoint does not hold it."""
        if not self._stored[name]:
            raise LookupError(f"no stored tensor gives {name}")
        key, pattern = self._stored[name][0]
        if pattern is None:
            return self._read(key)
        converter = copy.deepcopy(self._converters[pattern])
        for key, pattern in self._stored[name]:
            converter.add_tensor(name, key, pattern, partial(self._read, key))
        value = converter.convert(name, model=self._model, config=self._model.config)[name]
        return value[0] if isinstance(value, list) else value
