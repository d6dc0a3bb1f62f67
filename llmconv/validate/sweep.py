"""Takes the probes through the source and the emulator side by side, one layer in memory at a time.

It only measures. `judgement.py` turns the measurements into findings.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Any

import torch
from torch import Tensor

from llmconv import progress
from llmconv.errors import ArtifactError
from llmconv.report import Place
from llmconv.runtimes.arithmetic import Arithmetic
from llmconv.runtimes.attention import ScoreRange, Step
from llmconv.runtimes.emulator import Emulator, LayerState, Trace
from llmconv.validate.distances import Divergence, centred, logit_error, relative_error
from llmconv.validate.logic import StageComparison
from llmconv.validate.measures import LayerMeasures, Measures
from llmconv.validate.modes import HalfMode, ScoreJitter, jittered
from llmconv.validate.probes import Probe
from llmconv.validate.reference import Passage, Reference
from llmconv.validate.rounding import Rounding, Substitution

TOKENS_AT_A_TIME = 1024
LOGITS_AT_A_TIME = 2**24
LEAST_FOR_MEDIAN = 12  # tokens in a row
LEAST_UPDATE = 2**-6  # of a layer's output; a smaller update's error is all in the rounding of the residual
ROUTING_TIE = 1e-4  # between two experts' logits: f32 noise may pick either, so such a token's MLP is not judged


@dataclass
class Stream:
    """One probe's hidden states on their way up."""

    probe: Probe
    whole: bool  # goes through every layer, even where it is not checked
    source: Tensor
    approximated: Tensor | None
    artifact: Tensor | None  # the emulator's own, at the real dtype; None once a stage could not be loaded


@dataclass
class Expectation:
    """What the source's layer makes of one probe, with its weights rounded as the artifact's are."""

    stream: Stream
    hidden: Tensor
    passage: Passage
    attention_noise: Tensor
    mlp_noise: Tensor
    mlp_size: Tensor  # what the MLP's errors are relative to
    half_errors: Tensor | None


def run_layer(
    emulator: Emulator,
    weights: Any,
    index: int,
    probe: Probe,
    hidden: Tensor,
    math: Arithmetic,
    scores: ScoreRange | None = None,
    attention: Tensor | None = None,
) -> Trace:
    state, traces = LayerState(scores=scores), []
    for start in range(0, hidden.shape[1], TOKENS_AT_A_TIME):
        part = slice(start, start + TOKENS_AT_A_TIME)
        step = Step(probe.mask[:, : part.stop], start, probe.prompt_length)
        given = None if attention is None else attention[:, part]
        traces.append(emulator.layer(weights, index, hidden[:, part], step, math, state, given))
    columns = zip(*(vars(trace).values() for trace in traces), strict=True)
    return Trace(*(None if parts[0] is None else torch.cat(parts, 1) for parts in columns))  # type: ignore[arg-type]


@dataclass
class Sweep:
    reference: Reference
    emulator: Emulator
    unrounded: Emulator  # the same, but holding the f32 results of any rewrite that does arithmetic
    rewritten_layers: set[int | None]  # where the two differ
    rounding: Rounding
    substitution: Substitution
    measures: Measures = field(default_factory=Measures)
    streams: list[Stream] = field(default_factory=list)

    def run(self, probes: list[Probe], whole: bool) -> Measures:
        """With `whole`, even the probes that are not deep get an end-to-end result."""
        windows = self.emulator.spec.windows
        first_of_a_kind = {windows.index(window) for window in windows}
        with progress.step("Checking layers", len(windows) + 2) as advance:
            self._embedding(probes, whole)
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
        ends = self.emulator.load_ends("head")
        with self.reference.head() as source:
            yield source, lambda hidden: self.emulator.logits(ends, hidden, self.emulator.arithmetic())

    @contextmanager
    def _loading(self, place: Place) -> Iterator[None]:
        """A stage that cannot be loaded ends the end-to-end run. The other stages are still checked."""
        try:
            yield
        except ArtifactError as error:
            self.measures.unloadable.append((place, error))
            for stream in self.streams:
                stream.artifact = None

    def _embedding(self, probes: list[Probe], whole: bool) -> None:
        with self.reference.embedding() as embed:
            for probe in probes:
                hidden = embed(probe.ids, probe.positions)
                approximated = hidden if self.substitution and probe.deep else None
                self.streams.append(Stream(probe, whole or probe.deep, hidden, approximated, None))

        place, spec, exact = Place(stage="embedding"), self.emulator.spec, Arithmetic(torch.float32)
        with self._loading(place), self.reference.embedding(self.rounding) as embed:
            ends = self.emulator.load_ends("embedding")
            for stream in self.streams:
                if stream.whole:
                    probe = stream.probe
                    stream.artifact = self.emulator.embed(ends, probe.ids, probe.positions, self.emulator.arithmetic())
            # Every row of both tables, whichever tokens the probes use.
            limit = self.emulator.options.max_length
            everything = torch.arange(max(spec.vocab, limit), device=self.emulator.device)[None]
            errors = [
                relative_error(
                    self.emulator.embed(ends, n % spec.vocab, n % limit, exact), embed(n % spec.vocab, n % limit)
                )
                for n in everything.split(TOKENS_AT_A_TIME, 1)
            ]
            self.measures.embedding = StageComparison(place)
            table = Probe("table", everything % spec.vocab, torch.ones_like(everything, dtype=torch.bool), 1)
            self.measures.embedding.include(table, torch.cat(errors, 1))
        self._note_non_finite(place)

    def _layer(self, index: int, first_of_its_kind: bool) -> None:
        reference = self.reference
        passing = [stream for stream in self.streams if stream.whole or first_of_its_kind]
        with reference.loaded(index):
            untouched = [reference.layer(index, stream.source, stream.probe.mask) for stream in passing]
            for stream in passing:
                if stream.approximated is not None:
                    stream.approximated = reference.layer(
                        index, stream.approximated, stream.probe.mask, self.substitution
                    ).output
            altered = reference.round_layer(index, self.rounding) or bool(self.substitution)
            expectations = [
                self._expectation(index, stream, None if altered else passage)
                for stream, passage in zip(passing, untouched, strict=True)
                if stream.probe.deep or first_of_its_kind
            ]
        for stream, passage in zip(passing, untouched, strict=True):
            stream.source = passage.output
        del untouched

        with self._loading(Place(stage="attention", layer=index)):
            weights = self.unrounded.load_layer(index)
            measures = self.measures.layers[index] = self._logic(index, weights, expectations)
            if index in self.rewritten_layers:
                del weights
                weights = self.emulator.load_layer(index)
            measures.half_ratio = self._half_ratio(index, weights, expectations)
            for stream in passing:
                if stream.artifact is not None:
                    trace = run_layer(
                        self.emulator, weights, index, stream.probe, stream.artifact, self.emulator.arithmetic()
                    )
                    stream.artifact = trace.output
                    if not trace.attention[stream.probe.mask].isfinite().all():
                        self.measures.first_non_finite = self.measures.first_non_finite or measures.attention.place
        self._note_non_finite(Place(stage="mlp", layer=index))

    def _expectation(self, index: int, stream: Stream, passage: Passage | None) -> Expectation:
        def run(hidden: Tensor, **changes: Any) -> Passage:
            return self.reference.layer(index, hidden, stream.probe.mask, self.substitution, **changes)

        hidden = stream.source
        passage = passage or run(hidden)
        moved_input, moved_attention = jittered(hidden), jittered(passage.attention)
        moved = run(moved_input, mode=ScoreJitter(), attention=moved_attention)
        update = passage.output - hidden - passage.attention
        size = torch.maximum(update.norm(dim=-1), LEAST_UPDATE * passage.output.norm(dim=-1))[..., None]
        mlp_noise = relative_error(moved.output - moved_input - moved_attention, update, size)

        half_errors, dtype = None, self.emulator.arithmetic().dtype
        for half_scores in dict.fromkeys([self.emulator.half_scores, False]) if dtype != torch.float32 else ():
            half_errors = _half_errors(run(hidden, mode=HalfMode(dtype, half_scores)).output, hidden, passage, dtype)
            if half_errors[stream.probe.mask].isfinite().all():
                break
        attention_noise = relative_error(moved.attention, passage.attention)
        return Expectation(stream, hidden, passage, attention_noise, mlp_noise, size, half_errors)

    def _logic(self, index: int, weights: Any, expectations: list[Expectation]) -> LayerMeasures:
        stages = (
            StageComparison(Place(stage="attention", layer=index)),
            StageComparison(Place(stage="mlp", layer=index)),
        )
        measures, exact = LayerMeasures(*stages), Arithmetic(torch.float32, watch=True)
        head_errors = []
        for expected in expectations:
            probe, passage = expected.stream.probe, expected.passage
            trace = run_layer(
                self.unrounded, weights, index, probe, expected.hidden, exact, measures.scores, passage.attention
            )
            measures.attention.include(
                probe, relative_error(trace.attention, passage.attention), expected.attention_noise
            )
            decided = None if trace.routing_margin is None else ~(trace.routing_margin < ROUTING_TIE)
            errors = relative_error(trace.output, passage.output, expected.mlp_size)
            measures.mlp.include(probe, errors, expected.mlp_noise, decided)
            found, wanted = (
                c[probe.mask].unflatten(-1, (self.emulator.spec.heads, -1)) for c in (trace.context, passage.context)
            )
            head_errors.append(relative_error(found, wanted, wanted.flatten(1)[:, None]).amax(0))
        measures.attention.head_errors = torch.stack(head_errors).amax(0)
        measures.peak = exact.peak
        return measures

    def _half_ratio(self, index: int, weights: Any, expectations: list[Expectation]) -> float | None:
        """The worst row's median error over the source's. Worst tokens are useless here: honest ones reach 0.7."""
        math, ratios = self.emulator.arithmetic(), []
        for expected in expectations:
            if expected.half_errors is None:
                continue
            probe = expected.stream.probe
            output = run_layer(self.emulator, weights, index, probe, math.round(expected.hidden), math).output
            errors = _half_errors(output, expected.hidden, expected.passage, math.dtype)
            if not errors[probe.mask].isfinite().all():
                return inf
            # A source layer that adds almost nothing rounds nothing, where ranks round their shares of the residual.
            wanted = expected.passage.output
            least = (math.round(wanted) - wanted).norm(dim=-1)
            for found, own, real in zip(errors, torch.maximum(expected.half_errors, least), probe.mask, strict=True):
                baseline = float(own[real].median())
                if real.sum() >= min(LEAST_FOR_MEDIAN, self.emulator.options.max_length) and 0 < baseline < inf:
                    ratios.append(float(found[real].median()) / baseline)
        return max(ratios, default=None)

    def _head(self) -> None:
        place, exact = Place(stage="head"), Arithmetic(torch.float32)
        comparison, end_to_end, approximation, offsets = StageComparison(place), Divergence(), Divergence(), []
        chunk = max(1, LOGITS_AT_A_TIME // self.emulator.spec.vocab)
        with self._loading(place), self.heads() as (source_head, emulated_head):
            ends = self.unrounded.load_ends("head")
            for stream in (stream for stream in self.streams if stream.whole):
                probe = stream.probe
                errors, noise = (torch.zeros_like(probe.mask, dtype=torch.float32) for _ in range(2))
                for tokens in probe.mask.nonzero().split(chunk):
                    where = tuple(tokens.T)
                    hidden, positions = stream.source[where], probe.positions[where]
                    source = source_head(hidden)
                    offsets.append(source.mean(-1).abs() / centred(source).square().mean(-1).sqrt())
                    if stream.artifact is not None:
                        logits = emulated_head(stream.artifact[where])
                        end_to_end.include(logits, source, positions)
                        if not logits.isfinite().all():
                            self.measures.first_non_finite = self.measures.first_non_finite or place
                    if stream.approximated is not None:
                        approximation.include(
                            source_head(stream.approximated[where], substitution=self.substitution), source, positions
                        )
                    if probe.deep:
                        wanted = source_head(hidden, self.rounding, self.substitution)
                        errors[where] = logit_error(self.unrounded.logits(ends, hidden, exact), wanted)
                        noise[where] = logit_error(
                            source_head(jittered(hidden), self.rounding, self.substitution), wanted
                        )
                comparison.include(probe, errors, noise)
            self.measures.head = comparison
            self.measures.logit_offset = float(torch.cat(offsets).median())
            self.measures.precision = None if self.measures.unloadable else end_to_end.precision()
            self.measures.approximation = approximation.precision() if self.substitution else None

    def _note_non_finite(self, place: Place) -> None:
        if any(s.artifact is not None and not s.artifact[s.probe.mask].isfinite().all() for s in self.streams):
            self.measures.first_non_finite = self.measures.first_non_finite or place


def _half_errors(output: Tensor, hidden: Tensor, passage: Passage, dtype: torch.dtype) -> Tensor:
    """For each token, the length of the error in what the layer adds."""
    added = output - hidden.to(dtype).float()
    return (added - (passage.output - hidden)).norm(dim=-1).nan_to_num(nan=inf, posinf=inf)
