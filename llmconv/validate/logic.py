"""Check 2: in f32, and from the source's own input, no token's error may stand out from its stage's noise."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from llmconv.report import Place, StageError
from llmconv.validate.distances import finite
from llmconv.validate.probes import Probe

LEAST_THRESHOLD = 3e-5
NOISE_MULTIPLE = 20.0


@dataclass
class StageComparison:
    """The errors of one stage on every probe, and the noise that sets its threshold."""

    place: Place
    errors: list[tuple[Probe, Tensor]] = field(default_factory=list)  # [rows, tokens], zero on padding
    floor: float = 0.0
    head_errors: Tensor | None = None  # attention only: each head's worst, before the output projection

    def include(self, probe: Probe, errors: Tensor, noise: Tensor | None = None, judged: Tensor | None = None) -> None:
        """Takes in one probe's errors and noise. Where `judged` is given, only those tokens count."""
        judged = probe.mask if judged is None else judged & probe.mask
        floor = 0.0 if noise is None else float(torch.where(judged, noise, 0).max())
        if probe.emulator_only and floor < float("inf"):
            # Special tokens are noisier than text. They come last, and are held to their own noise, not text to theirs.
            errors, floor = errors * (self.threshold / max(self.threshold, NOISE_MULTIPLE * floor)), 0.0
        self.errors.append((probe, torch.where(judged, errors, 0)))
        self.floor = max(self.floor, floor)

    @property
    def error(self) -> float:
        return max((float(errors.max()) for _, errors in self.errors), default=float("inf"))

    @property
    def threshold(self) -> float:
        return max(LEAST_THRESHOLD, NOISE_MULTIPLE * self.floor)

    @property
    def failed(self) -> bool:
        return not self.error <= self.threshold < float("inf")

    def figures(self) -> StageError:
        return StageError(place=self.place, error=finite(self.error), threshold=finite(self.threshold))
