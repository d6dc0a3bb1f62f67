"""Takes the probes up through the source and the artifact side by side, one stage in memory at a time.

It only measures. `check.py` turns the measurements into findings.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llmconv import progress
from llmconv.reference.modes import jittered
from llmconv.reference.stepping import Pass, SteppedModel
from llmconv.report import Place, Precision
from llmconv.validate.distances import Divergence, centred, relative_error
from llmconv.validate.logic import StageComparison
from llmconv.validate.probes import Probe
from llmconv.validate.standard.arithmetic import WideProducts

TOKENS_AT_A_TIME = 1024  # further probes make another sweep
MOST_LOGITS = 512  # positions in a row; a longer one gives logits at evenly spread ones
LOGITS_AT_A_TIME = 2**24
LEAST_UPDATE = 2**-6  # of a layer's output; a smaller update's error is all in the rounding of the residual
NUDGE = 2**-15  # relative: far above rounding, and so small that a layer is linear over it
JUMP = 100.0  # a token's noise over the median token's, from which it has changed experts


class CannotFollow(Exception):
    """The model does something that running it a stage at a time does not allow for."""


@dataclass
class Passes:
    """One probe's pass through each model."""

    probe: Probe
    positions: Tensor  # those that give logits
    source: Pass
    exact: Pass
    artifact: Pass
    base: Pass | None

    def __iter__(self) -> Iterator[Pass]:
        return iter(run for run in (self.source, self.exact, self.artifact, self.base) if run is not None)

    def by_token(self, hidden: Tensor) -> Tensor:
        """As [rows, tokens, channels] in f32. Some models carry several streams, ahead of the rows or behind them."""
        ahead = hidden.dim() == 4 and hidden.shape[:2] != self.probe.ids.shape
        hidden = hidden.movedim(0, 2) if ahead else hidden
        if hidden.shape[:2] != self.probe.ids.shape:
            raise CannotFollow(f"its layers take hidden states of shape {list(hidden.shape)}")
        return hidden.flatten(2).float()


@dataclass
class Comparison:
    """The models, and what was measured on them."""

    source: SteppedModel  # in f32, with any adapter unmerged
    exact: SteppedModel  # the artifact's config and unrounded weights, in f32; each stage gets the source's input
    artifact: SteppedModel  # as transformers loads it, end to end at its dtype
    base: SteppedModel | None  # the source without its adapter
    watch: bool  # whether to measure `peaks`

    stages: dict[Place, StageComparison] = field(default_factory=dict)
    peaks: dict[Place, float] = field(default_factory=lambda: defaultdict(float))  # the source's largest activations
    drift: dict[Place, float] = field(default_factory=lambda: defaultdict(float))  # the artifact's median error
    first_non_finite: Place | None = None
    divergence: Divergence = field(default_factory=Divergence)
    base_divergence: Divergence = field(default_factory=Divergence)
    prompts: dict[int, Precision] = field(default_factory=dict)

    def run(self, probes: list[Probe]) -> None:
        sweeps = _sweeps(probes)
        with progress.step("Checking layers", len(sweeps) * len(self.source.stages)) as advance:
            for sweep in sweeps:
                with self._started(sweep) as passes:
                    self._sweep(passes, advance)

    @contextmanager
    def _started(self, probes: list[Probe]) -> Iterator[list[Passes]]:
        with ExitStack() as stack:
            passes = []
            for probe in probes:
                length = probe.ids.shape[1]
                positions = torch.linspace(0, length - 1, min(length, MOST_LOGITS)).round().long()
                kept = positions if length > MOST_LOGITS else None
                source, exact, artifact = (
                    Pass(each, probe.ids, kept) for each in (self.source, self.exact, self.artifact)
                )
                base = None if self.base is None else Pass(self.base, probe.ids, kept)
                passes.append(Passes(probe, positions, source, exact, artifact, base))
                for run in passes[-1]:
                    stack.callback(run.throw)  # a pass that is left paused would never be freed
                    _advance(run)
            yield passes

    def _sweep(self, passes: list[Passes], advance: progress.Advance) -> None:
        entered = False
        while (place := _next_place(passes)).stage != "head":
            if place.layer is None:
                for model, runs in self._by_model(passes):
                    _advance_all(model, runs)
            else:
                if not entered:
                    self._embedding(passes)
                entered = True
                self._layer(place, passes)
            advance(1)
        if not entered:
            raise CannotFollow("it calls none of its layers")
        self._head(place, passes)
        advance(1)

    def _by_model(self, passes: list[Passes]) -> Iterator[tuple[SteppedModel, tuple[Pass, ...]]]:
        models = filter(None, (self.source, self.exact, self.artifact, self.base))
        return zip(models, zip(*passes, strict=True), strict=True)

    def _embedding(self, passes: list[Passes]) -> None:
        """Compares what the first layer is given."""
        stage = self._stage(Place(stage="embedding"))
        for each in passes:
            expected, found = (each.by_token(run.hidden) for run in (each.source, each.exact))
            _require_finite(expected, stage.place)
            stage.include(each.probe, relative_error(found, expected))
            self._note_non_finite(each.artifact.hidden, stage.place)

    def _layer(self, place: Place, passes: list[Passes]) -> None:
        layer, products = passes[0].source.stage, WideProducts(self.watch)
        inputs = [(each.source.hidden.clone(), each.source.stage_as_function()) for each in passes]
        with self.source.loaded(layer), products:
            expected = [each.source.advance() for each in passes]
        with self.exact.loaded(passes[0].exact.stage):
            found = [_advance(each.exact, output) for each, output in zip(passes, expected, strict=True)]
        if self.base is not None:
            _advance_all(self.base, [each.base for each in passes if each.base is not None])

        sizes, errors = [], []
        for each, (hidden, _), output, own in zip(passes, inputs, expected, found, strict=True):
            wanted = each.by_token(output)
            _require_finite(wanted, place)
            update = (wanted - each.by_token(hidden)).norm(dim=-1) if hidden.shape == output.shape else torch.zeros(())
            sizes.append(torch.maximum(update, LEAST_UPDATE * wanted.norm(dim=-1))[..., None])
            errors.append(relative_error(each.by_token(own), wanted, sizes[-1]))
            rounded = each.by_token(_advance(each.artifact))
            self._note_non_finite(rounded, place)
            self.drift[place] = max(self.drift[place], float(relative_error(rounded, wanted).median()))
            self.peaks[place] = max(self.peaks[place], products.peak, float(wanted.abs().max()))

        stage = self._stage(place)
        if all(error.max() <= stage.threshold for error in errors):  # then the noise, which is slow, changes nothing
            for each, error in zip(passes, errors, strict=True):
                stage.include(each.probe, error)
            return
        with self.source.loaded(layer):
            for each, (hidden, function), error, size in zip(passes, inputs, errors, sizes, strict=True):
                noise = each.by_token(_noise(function, hidden)).norm(dim=-1) / size[..., 0].clamp(min=1e-30)
                stage.include(each.probe, error, noise, noise <= JUMP * noise.median() + stage.threshold)

    def _head(self, place: Place, passes: list[Passes]) -> None:
        with self.source.loaded(passes[0].source.stage):
            expected = [_logits(each.source) for each in passes]
        with self.exact.loaded(passes[0].exact.stage):
            for each, wanted in zip(passes, expected, strict=True):
                _require_finite(wanted, place)
                # A shift that all of a token's logits share is rounded with them, so it counts in their size.
                errors = torch.zeros(each.probe.ids.shape)
                errors[:, each.positions] = relative_error(centred(_logits(each.exact)), centred(wanted), wanted)
                self._stage(place).include(each.probe, errors)
        for each, wanted in zip(passes, expected, strict=True):
            logits, own = _logits(each.artifact), Divergence()
            self._note_non_finite(logits, place)
            _include(own, logits, wanted, each.positions)
            self.divergence.extend(own)
            if each.probe.prompt_number:
                self.prompts[each.probe.prompt_number] = own.precision()
        if self.base is not None and passes[0].base is not None:
            with self.base.loaded(passes[0].base.stage):
                for each, wanted in zip(passes, expected, strict=True):
                    assert each.base is not None
                    _include(self.base_divergence, _logits(each.base), wanted, each.positions)

    def _stage(self, place: Place) -> StageComparison:
        return self.stages.setdefault(place, StageComparison(place))

    def _note_non_finite(self, values: Tensor, place: Place) -> None:
        if self.first_non_finite is None and not values.isfinite().all():
            self.first_non_finite = place


def _sweeps(probes: list[Probe]) -> list[list[Probe]]:
    sweeps: list[list[Probe]] = [[]]
    for probe in probes:
        if sweeps[-1] and sum(each.ids.numel() for each in (*sweeps[-1], probe)) > TOKENS_AT_A_TIME:
            sweeps.append([])
        sweeps[-1].append(probe)
    return sweeps


def _next_place(passes: list[Passes]) -> Place:
    place, *others = {run.place for each in passes for run in each}
    if others or place is None:
        raise CannotFollow("its passes do not all go through the same layers, and then through the head")
    return place


def _advance(run: Pass, substitute: Tensor | None = None) -> Tensor:
    with WideProducts():
        return run.advance(substitute)


def _advance_all(model: SteppedModel, runs: "tuple[Pass, ...] | list[Pass]") -> None:
    with model.loaded(runs[0].stage):
        for run in runs:
            _advance(run)


def _logits(run: Pass) -> Tensor:
    logits = _advance(run)
    if run.place is not None:
        raise CannotFollow("it goes on after its head")
    return logits


def _noise(function: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """What is left of a nudge up and an equal nudge down: fresh rounding, or a jump where two experts nearly tie."""
    nudge = jittered(hidden, NUDGE) - hidden
    with WideProducts():
        return function(hidden + nudge) + function(hidden - nudge) - 2 * function(hidden.clone())


def _include(divergence: Divergence, found: Tensor, expected: Tensor, positions: Tensor) -> None:
    step = max(1, LOGITS_AT_A_TIME // expected.shape[-1])
    columns = (found.flatten(0, 1), expected.flatten(0, 1), positions.repeat(len(expected)))
    for chunk in zip(*(column.split(step) for column in columns), strict=True):
        divergence.include(*chunk)


def _require_finite(values: Tensor, place: Place) -> None:
    if not values.isfinite().all():
        raise CannotFollow(f"in f32 the source's own values are not finite, from {place} on")
