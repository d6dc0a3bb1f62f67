"""What one validation leaves for the next, after a repair: neither the source nor the tokenizer has changed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from llmconv.reference.model import Reference
from llmconv.report import TextResult
from llmconv.text.check import TextCheck
from llmconv.validate.measures import Measures, ProbeState
from llmconv.validate.probes import Probe

MOST_BYTES = 2**28  # of the source's results; any others are computed again

Result = TypeVar("Result")


@dataclass
class EarlierWork:
    """Serves validations of one source with the same options and check options."""

    room: int = 0  # bytes that are left for the source's results
    only_head_changed: bool = False  # since the last validation
    text: tuple[TextCheck, TextResult] | None = None
    reference: Reference | None = None  # whose head can run only once one of its own layers has
    below_head: tuple[list[ProbeState], Measures] | None = None
    base_kl: float | None = None  # with an adapter
    _probes: list[Probe] = field(default_factory=list)
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def adopt(self, probes: list[Probe]) -> list[Probe]:
        """The earlier probes if these are the same. They differ if a real runtime has come within reach, or left it."""
        if len(probes) != len(self._probes) or not all(map(_same, probes, self._probes)):
            self._probes, self._results, self.below_head, self.base_kl = probes, {}, None, None
        return self._probes

    def remembered(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """A result that depends on the source and the probes alone. It is kept while there is room."""
        if key in self._results:
            return self._results[key]
        result = compute()
        if (size := _bytes_in(result)) < self.room:
            self._results[key], self.room = result, self.room - size
        return result


def _same(first: Probe, second: Probe) -> bool:
    return first.name == second.name and torch.equal(first.ids, second.ids)


def _bytes_in(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes()
    parts = vars(value).values() if is_dataclass(value) else value if isinstance(value, list | tuple) else ()
    return sum(map(_bytes_in, parts))
