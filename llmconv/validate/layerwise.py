"""Takes the probes through the source and the emulator side by side, one layer in memory at a time.

It only measures. `judgement.py` turns the measurements into findings.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from llmconv import progress
from llmconv.emulation.arithmetic import Arithmetic
from llmconv.emulation.attention import ScoreRange, Step
from llmconv.emulation.emulator import Emulator, LayerState
from llmconv.errors import ArtifactError
from llmconv.reference.model import Reference
from llmconv.reference.modes import HalfMode, ScoreJitter, jittered
from llmconv.reference.outputs import LayerOutputs
from llmconv.reference.rounding import Rounding, Substitution
from llmconv.report import Place
from llmconv.validate import routing
from llmconv.validate.distances import Divergence, centred, logit_error, relative_error
from llmconv.validate.logic import StageComparison
from llmconv.validate.measures import LayerMeasures, Measures
from llmconv.validate.probes import Probe

TOKENS_AT_A_TIME = 1024
LOGITS_AT_A_TIME = 2**24
LEAST_FOR_MEDIAN = 12  # tokens in a row
LEAST_UPDATE = 2**-6  # of a layer's output; a smaller update's error is all in the rounding of the residual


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
class ReferenceResult:
    """What the source's layer makes of one probe, with its weights rounded as the artifact's are."""

    state: ProbeState
    hidden: Tensor
    outputs: LayerOutputs
    attention_noise: Tensor
    mlp_noise: Tensor
    mlp_size: Tensor  # what the MLP's errors are relative to
    half: LayerOutputs | None  # the source layer's own result at the artifact's dtype
    routing_margin: Tensor | None = None  # the emulator's, in f32


def run_layer(
    emulator: Emulator,
    weights: Any,
    index: int,
    probe: Probe,
    hidden: Tensor,
    arithmetic: Arithmetic,
    scores: ScoreRange | None = None,
    attention: Tensor | None = None,
) -> LayerOutputs:
    """Runs a probe through one of the emulator's layers, TOKENS_AT_A_TIME at a time."""
    layer_state, parts = LayerState(scores=scores), []
    for start in range(0, hidden.shape[1], TOKENS_AT_A_TIME):
        part = slice(start, start + TOKENS_AT_A_TIME)
        step = Step(probe.mask[:, : part.stop], start, probe.prompt_length)
        given = None if attention is None else attention[:, part]
        parts.append(emulator.layer(weights, index, hidden[:, part], step, arithmetic, layer_state, given))
    columns = zip(*(vars(emulated).values() for emulated in parts), strict=True)
    return LayerOutputs(*(None if column[0] is None else torch.cat(column, 1) for column in columns))  # type: ignore[arg-type]


@dataclass
class LayerwiseComparison:
    """One pass of the probes up through both models."""

    reference: Reference
    emulator: Emulator
    unrounded: Emulator  # the same, but holding the f32 results of any rewrite that does arithmetic
    rewritten_layers: set[int | None]  # where the two differ
    rounding: Rounding
    substitution: Substitution
    centred_residual: bool = False  # the artifact's hidden states are the source's, less each token's mean
    measures: Measures = field(default_factory=Measures)
    states: list[ProbeState] = field(default_factory=list)

    def run(self, probes: list[Probe], end_to_end: bool) -> Measures:
        """Measures every stage. With `end_to_end`, even a probe that is not checked at every layer reaches the head."""
        windows = self.emulator.spec.windows
        first_of_a_kind = {windows.index(window) for window in windows}
        with progress.step("Checking layers", len(windows) + 2) as advance:
            self._embedding(probes, end_to_end)
            for index in range(len(windows)):
                advance(1)
                self._layer(index, index in first_of_a_kind)
            advance(1)
            self._head()
            advance(1)
        return self.measures

    @contextmanager
    def heads(self) -> Iterator[tuple[Callable[..., Tensor], Callable[[Tensor], Tensor]]]:
        """The source's and the emulator's functions from the last layer's output to logits."""
        non_layer = self.emulator.load_non_layer("head")
        with self.reference.head() as source:
            yield source, lambda hidden: self.emulator.logits(non_layer, hidden, self.emulator.arithmetic())

    @contextmanager
    def _loading(self, place: Place) -> Iterator[None]:
        """A stage that cannot be loaded ends the end-to-end run. The other stages are still checked."""
        try:
            yield
        except ArtifactError as error:
            self.measures.unloadable.append((place, error))
            for state in self.states:
                state.artifact = None

    def _as_held(self, hidden: Tensor) -> Tensor:
        """One of the source's hidden states, or an update to it, as the artifact should hold it."""
        return centred(hidden) if self.centred_residual else hidden

    def _held_outputs(self, outputs: LayerOutputs) -> LayerOutputs:
        return replace(outputs, attention=self._as_held(outputs.attention), output=self._as_held(outputs.output))

    def _embedding(self, probes: list[Probe], end_to_end: bool) -> None:
        with self.reference.embedding() as embed:
            for probe in probes:
                hidden = embed(probe.ids, probe.positions)
                approximated = hidden if self.substitution and probe.every_layer else None
                self.states.append(ProbeState(probe, end_to_end or probe.every_layer, hidden, approximated, None))

        place, exact = Place(stage="embedding"), Arithmetic(torch.float32)
        with self._loading(place), self.reference.embedding(self.rounding) as embed:
            non_layer = self.emulator.load_non_layer("embedding")
            for state in self.states:
                if state.end_to_end:
                    probe = state.probe
                    state.artifact = self.emulator.embed(
                        non_layer, probe.ids, probe.positions, self.emulator.arithmetic()
                    )
            # Every row of both tables, whichever tokens the probes use. A padded vocabulary has more.
            vocab, limit = self.reference.model.config.vocab_size, self.emulator.options.max_length
            if None in self.rewritten_layers:
                non_layer = self.unrounded.load_non_layer("embedding")
            everything = torch.arange(max(vocab, limit), device=self.emulator.device)[None]
            errors = [
                relative_error(
                    self.unrounded.embed(non_layer, n % vocab, n % limit, exact),
                    self._as_held(embed(n % vocab, n % limit)),
                )
                for n in everything.split(TOKENS_AT_A_TIME, 1)
            ]
            self.measures.embedding = StageComparison(place)
            table = Probe("table", everything % vocab, torch.ones_like(everything, dtype=torch.bool), 1)
            self.measures.embedding.include(table, torch.cat(errors, 1))
        self._note_non_finite(place)

    def _layer(self, index: int, first_of_its_kind: bool) -> None:
        reference = self.reference
        passing = [state for state in self.states if state.end_to_end or first_of_its_kind]
        with reference.loaded(index):
            untouched = [reference.layer(index, state.source, state.probe.mask) for state in passing]
            for state in passing:
                if state.approximated is not None:
                    state.approximated = reference.layer(
                        index, state.approximated, state.probe.mask, self.substitution
                    ).output
            altered = reference.round_layer(index, self.rounding) or bool(self.substitution)
            references = [
                self._reference_result(index, state, None if altered else outputs)
                for state, outputs in zip(passing, untouched, strict=True)
                if state.probe.every_layer or first_of_its_kind
            ]
        for state, outputs in zip(passing, untouched, strict=True):
            state.source = outputs.output
        del untouched

        with self._loading(Place(stage="attention", layer=index)):
            weights = self.unrounded.load_layer(index)
            measures = self.measures.layers[index] = self._logic(index, weights, references)
            if index in self.rewritten_layers:
                del weights
                weights = self.emulator.load_layer(index)
            measures.half_ratio = self._half_ratio(index, weights, references)
            self._advance_artifact(index, weights, passing, references)
        self._note_non_finite(Place(stage="mlp", layer=index))

    def _advance_artifact(
        self, index: int, weights: Any, passing: list[ProbeState], references: list[ReferenceResult]
    ) -> None:
        """Takes the emulator's own hidden states through the layer, at the real dtype."""
        arithmetic, margins = self.emulator.arithmetic(), {}
        for state in passing:
            if state.artifact is not None:
                emulated = run_layer(self.emulator, weights, index, state.probe, state.artifact, arithmetic)
                state.artifact = emulated.output
                if emulated.routing_margin is not None:
                    margins[state.probe] = emulated.routing_margin
                if not emulated.attention[state.probe.mask].isfinite().all():
                    place = Place(stage="attention", layer=index)
                    self.measures.first_non_finite = self.measures.first_non_finite or place
        moved = [
            (margins[probe] - expected.routing_margin)[probe.mask].abs().nan_to_num(0, 0)
            for expected in references
            if (probe := expected.state.probe) in margins and expected.routing_margin is not None
        ]
        drift = float(torch.cat(moved).median()) if moved else 0.0
        for state in passing:
            if state.probe in margins:
                ties = routing.tied(margins[state.probe], arithmetic.dtype, drift)
                state.ties = ties if state.ties is None else state.ties | ties

    def _reference_result(self, index: int, state: ProbeState, outputs: LayerOutputs | None) -> ReferenceResult:
        def run(hidden: Tensor, **changes: Any) -> LayerOutputs:
            return self.reference.layer(index, hidden, state.probe.mask, self.substitution, **changes)

        hidden = state.source
        outputs = outputs or run(hidden)
        moved_input, moved_attention = jittered(hidden), jittered(outputs.attention)
        moved = run(moved_input, mode=ScoreJitter(), attention=moved_attention)
        assert outputs.mlp is not None
        size = torch.maximum(outputs.mlp.norm(dim=-1), LEAST_UPDATE * outputs.output.norm(dim=-1))[..., None]
        # The MLP is judged by the layer's output, so its noise is all that moves there but the jitter itself.
        unmoved = outputs.output - hidden - outputs.attention
        mlp_noise = relative_error(moved.output - moved_input - moved_attention, unmoved, size)

        half, dtype = None, self.emulator.arithmetic().dtype
        for half_scores in dict.fromkeys([self.emulator.traits.half_scores, False]) if dtype != torch.float32 else ():
            half = run(hidden, mode=HalfMode(dtype, half_scores))
            if half.output[state.probe.mask].isfinite().all():
                break
        attention_noise = relative_error(moved.attention, outputs.attention)
        hidden, outputs, half = self._as_held(hidden), self._held_outputs(outputs), half and self._held_outputs(half)
        return ReferenceResult(state, hidden, outputs, attention_noise, mlp_noise, size, half)

    def _logic(self, index: int, weights: Any, references: list[ReferenceResult]) -> LayerMeasures:
        stages = (
            StageComparison(Place(stage="attention", layer=index)),
            StageComparison(Place(stage="mlp", layer=index)),
        )
        measures, exact = LayerMeasures(*stages), Arithmetic(torch.float32, watch=True)
        head_errors = []
        for expected in references:
            probe, outputs = expected.state.probe, expected.outputs
            emulated = run_layer(
                self.unrounded, weights, index, probe, expected.hidden, exact, measures.scores, outputs.attention
            )
            measures.attention.include(
                probe, relative_error(emulated.attention, outputs.attention), expected.attention_noise
            )
            margin = expected.routing_margin = emulated.routing_margin
            decided = None if margin is None else ~routing.tied(margin, torch.float32)
            errors = relative_error(emulated.output, outputs.output, expected.mlp_size)
            measures.mlp.include(probe, errors, expected.mlp_noise, decided)
            found, wanted = (
                c[probe.mask].unflatten(-1, (self.emulator.spec.heads, -1)) for c in (emulated.context, outputs.context)
            )
            head_errors.append(relative_error(found, wanted, wanted.flatten(1)[:, None]).amax(0))
        measures.attention.head_errors = torch.stack(head_errors).amax(0)
        measures.peak = exact.peak
        return measures

    def _half_ratio(self, index: int, weights: Any, references: list[ReferenceResult]) -> float | None:
        """The worst row's median error over the source's, or None if no row could be compared.

        Worst tokens are useless here: honest ones reach 0.7.
        """
        arithmetic, ratios = self.emulator.arithmetic(), []
        for expected in references:
            if expected.half is None:
                continue
            probe = expected.state.probe
            emulated = run_layer(self.emulator, weights, index, probe, arithmetic.round(expected.hidden), arithmetic)
            if not emulated.output[probe.mask].isfinite().all():
                return inf
            errors, own_errors = (_half_errors(each, expected, arithmetic.dtype) for each in (emulated, expected.half))
            # A source layer that adds almost nothing rounds nothing, where ranks round their shares of the residual.
            wanted = expected.outputs.output
            least = (arithmetic.round(wanted) - wanted).norm(dim=-1)
            for found, own, real in zip(errors, torch.maximum(own_errors, least), probe.mask, strict=True):
                baseline = float(own[real].median())
                if real.sum() >= min(LEAST_FOR_MEDIAN, self.emulator.options.max_length) and baseline < inf:
                    ratios.append(float(found[real].median()) / max(baseline, 1e-30))
        return max(ratios, default=None)

    def _head(self) -> None:
        place, exact = Place(stage="head"), Arithmetic(torch.float32)
        head, precision, approximation, offsets = StageComparison(place), Divergence(), Divergence(), []
        chunk = max(1, LOGITS_AT_A_TIME // self.emulator.spec.vocab)
        with self._loading(place), self.heads() as (source_head, emulated_head):
            non_layer = self.unrounded.load_non_layer("head")
            for state in (state for state in self.states if state.end_to_end):
                probe = state.probe
                errors, noise = (torch.zeros_like(probe.mask, dtype=torch.float32) for _ in range(2))
                own = Divergence()
                for tokens in probe.mask.nonzero().split(chunk):
                    where = tuple(tokens.T)
                    hidden, positions = state.source[where], probe.positions[where]
                    source = source_head(hidden)
                    offsets.append(source.mean(-1).abs() / centred(source).square().mean(-1).sqrt())
                    if state.artifact is not None:
                        logits = emulated_head(state.artifact[where])
                        own.include(logits, source, positions)
                        if not logits.isfinite().all():
                            self.measures.first_non_finite = self.measures.first_non_finite or place
                    if state.approximated is not None:
                        approximation.include(
                            source_head(state.approximated[where], substitution=self.substitution), source, positions
                        )
                    if probe.every_layer:
                        wanted = source_head(hidden, self.rounding, self.substitution)
                        found = self.unrounded.logits(non_layer, self._as_held(hidden), exact)
                        errors[where] = logit_error(found, wanted)
                        noise[where] = logit_error(
                            source_head(jittered(hidden), self.rounding, self.substitution), wanted
                        )
                head.include(probe, errors, noise)
                precision.extend(own)
                if probe.prompt_number and state.artifact is not None:
                    self.measures.prompts[probe.prompt_number] = own.precision()
            self.measures.head = head
            self.measures.logit_offset = float(torch.cat(offsets).nanmedian())  # a zero embedding can give 0 / 0
            self.measures.precision = None if self.measures.unloadable else precision.precision()
            self.measures.approximation = approximation.precision() if self.substitution else None

    def _note_non_finite(self, place: Place) -> None:
        if any(s.artifact is not None and not s.artifact[s.probe.mask].isfinite().all() for s in self.states):
            self.measures.first_non_finite = self.measures.first_non_finite or place


def _half_errors(half: LayerOutputs, expected: ReferenceResult, dtype: torch.dtype) -> Tensor:
    """For each token, the length of the error in what the layer adds. Where experts tie, only attention counts."""
    hidden, outputs = expected.hidden, expected.outputs
    errors = ((half.output - hidden.to(dtype).float()) - (outputs.output - hidden)).norm(dim=-1)
    if expected.routing_margin is not None:
        ties = routing.tied(expected.routing_margin, dtype)
        errors = torch.where(ties, (half.attention - outputs.attention).norm(dim=-1), errors)
    return errors.nan_to_num(nan=inf, posinf=inf)
