"""What one validation leaves for the next, after a repair: neither the source nor the tokenizer has changed."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from llmconv.reference.model import Reference
from llmconv.report import TextResult
from llmconv.text.check import TextCheck
from llmconv.validate.measures import Measures
from llmconv.validate.probes import Probe

MOST_BYTES = 2**30  # of hidden states on disk; any others are computed again


@dataclass
class ProbeState:
    """One probe's hidden states below the layer that comes next."""

    probe: Probe
    end_to_end: bool  # goes through every layer, even where it is not checked
    source: Tensor
    approximated: Tensor | None
    artifact: Tensor | None  # the emulator's own, at the real dtype; None once a stage could not be loaded
    ties: Tensor | None = None  # with experts, the tokens for which two of them nearly tied in some layer so far


@dataclass
class EarlierWork:
    """Serves validations of one source with the same options and check options. With no `folder` it keeps no states."""

    folder: Path | None = None
    only_head_changed: bool = False  # since the last validation
    text: tuple[TextCheck, TextResult] | None = None
    below_head: tuple[Reference, list[ProbeState], Measures] | None = None
    base_kl: float | None = None  # with an adapter
    _files: dict[tuple[int, int], Path] = field(default_factory=dict)
    _bytes: int = 0

    def keep_source(self, layer: int, number: int, state: ProbeState) -> None:
        """Keeps what the source's layer made of the probe with this number, on disk, so that memory stays level."""
        self._bytes += state.source.nbytes * (1 if state.approximated is None else 2)
        if self.folder and self._bytes <= MOST_BYTES:
            self._files[layer, number] = self.folder / f"{layer}-{number}.pt"
            torch.save((state.source, state.approximated), self._files[layer, number])

    def restore_source(self, layer: int, number: int, state: ProbeState) -> bool:
        """Moves the source's side of `state` past the layer, if that was kept."""
        if path := self._files.get((layer, number)):
            state.source, state.approximated = torch.load(path, weights_only=True)
        return path is not None
