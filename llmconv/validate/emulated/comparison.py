"""Runs the probes through the source and the emulator side by side, with one layer in memory at a time.

This module only measures. `rules.py` turns the measurements into findings.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from llmconv.convert.repairs import non_rotary_channels
from llmconv.emulation.arithmetic import Arithmetic
from llmconv.emulation.attention import ScoreRange
from llmconv.emulation.emulator import Emulator
from llmconv.errors import ArtifactError
from llmconv.reference.batching import run_together
from llmconv.reference.model import Reference
from llmconv.reference.modes import add_jitter
from llmconv.reference.rounding import Rounding, Substitution
from llmconv.report import Place
from llmconv.source.config.shrinking import first_layers_of_each_kind
from llmconv.source.multimodal import get_text_config
from llmconv.system import progress
from llmconv.validate.distances import find_router_ties, relative_error
from llmconv.validate.emulated.head import HEAD, HeadCheck
from llmconv.validate.emulated.layer import TOKENS_AT_A_TIME, LayerCheck, ReferenceResult, run_layer
from llmconv.validate.emulated.reuse import EarlierWork, ProbeState
from llmconv.validate.measures import KlAccumulator, LayerMeasures, Measures, StageComparison
from llmconv.validate.probes.sequences import Probe
from llmconv.validate.probes.subsampling import sample_layer_inputs
from llmconv.validate.rules import fails_below, is_near_a_limit, needs_noise

Inputs = list[tuple[Probe, Tensor]]  # each probe, with the source's hidden states at a layer's input


@dataclass
class LayerwiseComparison:
    """One run of the probes through both models, layer by layer."""

    reference: Reference
    emulator: Emulator
    unrounded: Emulator  # the same emulator, with the fp32 results of any rewrite that does arithmetic
    rewritten_layers: set[int | None]  # the layers in which `emulator` and `unrounded` differ
    rounding: Rounding
    substitution: Substitution
    centred_residual: bool = False  # the artifact subtracts each token's mean from its hidden states
    sampling: bool = False  # subsample the tokens of the per-layer checks, after the first layer of each kind
    runs_decoded: bool = False  # also run the emulator end to end in fp32, for a quantized artifact's agreement check
    earlier: EarlierWork = field(default_factory=EarlierWork)
    states: list[ProbeState] = field(default_factory=list)

    def __post_init__(self) -> None:
        emulator = self.emulator
        self.measures = Measures(
            emulator.options,
            emulator.traits,
            substitution=self.substitution,
            can_centre_keys=bool(non_rotary_channels(emulator.spec).any()),
        )

    @cached_property
    def _check(self) -> LayerCheck:
        return LayerCheck(self.reference, self.emulator, self.unrounded, self.substitution, self.centred_residual)

    def run(self, probes: list[Probe], end_to_end: bool) -> Measures:
        """Measures every stage. With `end_to_end`, every probe runs through every layer and lm_head."""
        probes = self.earlier.adopt(probes, end_to_end)
        if self.earlier.only_head_changed and self.earlier.below_head:
            self.states, self.measures = self.earlier.below_head
        else:
            self._check_embedding_and_layers(probes, end_to_end)
        # Save a copy from before lm_head, for a repair that changes only lm_head.
        measures = replace(self.measures, unloadable=[*self.measures.unloadable], kl=KlAccumulator())
        self.earlier.below_head = self.states, measures
        with progress.step("Checking lm_head"), self._loading(HEAD):
            is_rewritten = None in self.rewritten_layers  # None stands for the non-layer weights
            HeadCheck(self._check, self.rounding, self.states, self.measures, self.earlier).run(is_rewritten)
        return self.measures

    def _check_embedding_and_layers(self, probes: list[Probe], end_to_end: bool) -> None:
        windows = self.emulator.spec.windows
        first_of_a_kind = {windows.index(window) for window in windows}
        first_of_a_kind |= first_layers_of_each_kind(self.reference.model.config)
        with progress.step("Checking layers", len(windows) + 1) as advance:
            self._check_embedding(probes, end_to_end)
            for index in range(len(windows)):
                advance(1)
                self._layer(index, index in first_of_a_kind)
            advance(1)

    @contextmanager
    def heads(self) -> Iterator[tuple[Callable[..., Tensor], Callable[..., Tensor]]]:
        """Yields two functions from the last layer's output to logits: for the source, and for the emulator."""
        non_layer = self.emulator.load_non_layer("head")

        def emulated(hidden: Tensor, in_fp32: bool = False) -> Tensor:
            arithmetic = Arithmetic(torch.float32) if in_fp32 else self.emulator.arithmetic()
            return self.emulator.logits(non_layer, hidden, arithmetic)

        with self.reference.head() as source:
            yield source, emulated

    @contextmanager
    def _loading(self, place: Place) -> Iterator[None]:
        """Records a stage that cannot be loaded, and ends the end-to-end run. Other stages are still checked."""
        try:
            yield
        except ArtifactError as error:
            self.measures.unloadable.append((place, error))
            for state in self.states:
                state.artifact = None

    def _check_embedding(self, probes: list[Probe], end_to_end: bool) -> None:
        with self.reference.embedding() as embed:
            for probe in probes:
                hidden = embed(probe.ids, probe.positions)
                approximated = hidden if self.substitution and probe.every_layer else None
                self.states.append(
                    ProbeState(probe, end_to_end or probe.every_layer, hidden, approximated, artifact=None)
                )

        place, exact = Place(stage="embedding"), Arithmetic(torch.float32)
        with self._loading(place), self.reference.embedding(self.rounding) as embed:
            non_layer = self.emulator.load_non_layer("embedding")
            for state in self.states:
                if state.end_to_end:
                    probe = state.probe
                    state.artifact = self.emulator.embed(
                        non_layer, probe.ids, probe.positions, self.emulator.arithmetic()
                    )
                    if self.runs_decoded:  # the jitter gives an fp32 artifact a noise to compare with
                        state.decoded = add_jitter(state.artifact)
            # Check every row of the token and position embeddings, not only the rows that the probes use. The extra
            # rows of a padded vocabulary are left out.
            vocab = get_text_config(self.reference.model.config).vocab_size
            limit = self.emulator.options.max_length if self.emulator.spec.positions == "learned" else 1
            if None in self.rewritten_layers:  # None stands for the non-layer weights
                non_layer = self.unrounded.load_non_layer("embedding")
            everything = torch.arange(max(vocab, limit), device=self.emulator.device)[None]
            errors = [
                relative_error(
                    self.unrounded.embed(non_layer, n % vocab, n % limit, exact),
                    self._check.to_artifact_form(embed(n % vocab, n % limit)),
                )
                for n in everything.split(TOKENS_AT_A_TIME, 1)
            ]
            self.measures.embedding = StageComparison(place)
            all_rows = Probe(
                "embedding matrix", everything % vocab, torch.ones_like(everything, dtype=torch.bool), prompt_length=1
            )
            self.measures.embedding.include(all_rows, torch.cat(errors, 1))
        self._note_non_finite(place)

    def _layer(self, index: int, first_of_its_kind: bool) -> None:
        """Checks one layer, and advances both models' hidden states through it.

        The layer is measured again, on all tokens and with noise, if a sample is inconclusive or if the layer failed
        without its noise.
        """
        passing = [state for state in self.states if state.end_to_end or first_of_its_kind]
        checked = [state for state in passing if state.probe.every_layer or first_of_its_kind]
        inputs = [(state.probe, state.source) for state in checked]
        sample = None
        if self.sampling and not first_of_its_kind:
            sample = sample_layer_inputs(inputs, self.emulator.spec.windows[index], self.emulator.traits.left_padding)
        chosen = [sample, *((probe, hidden) for probe, hidden in inputs if probe.prompt_number)] if sample else inputs

        above, references = self.earlier.get_or_compute(
            ("layer", index), partial(self._run_source, index, passing, chosen)
        )
        for state, (source, approximated) in zip(passing, above, strict=True):
            state.source, state.approximated = source, approximated
        with_noise = references[0].attention_noise is not None

        # The parity check sees the largest values itself, unless it ran on a sample or on unquantized weights.
        arithmetic, scores = self.emulator.arithmetic(), ScoreRange()
        arithmetic.watch = sample is not None or self.emulator.options.quantize is not None
        with self._loading(Place(stage="attention", layer=index)):
            measures = self._measure(
                index, references, partial(self._run_artifact_layer, index, passing, references, arithmetic, scores)
            )
            del references
            peak = arithmetic.peak
            if sample:
                self.measures.sampled = True
                measures.include(scores, peak)
            # Once a layer has failed, the verdict and the first error are known, so a sample is enough for the rest.
            overflowed = not isfinite(peak + scores.peak)
            needs_all_tokens = (
                sample
                and not fails_below(self.measures, index)
                and (overflowed or self._needs_all_tokens(measures, checked))
            )
            if needs_all_tokens or (not with_noise and measures.failed):
                self._measure(
                    index,
                    self.earlier.get_or_compute(
                        ("whole", index), partial(self._run_source_on_all_tokens, index, inputs)
                    ),
                )
            if self.emulator.options.quantize:  # the parity check may not have multiplied by the codes
                self.measures.layers[index].include(scores, peak)
        self._note_non_finite(Place(stage="mlp", layer=index))

    def _run_source(
        self, index: int, passing: list[ProbeState], chosen: Inputs
    ) -> tuple[list[tuple[Tensor, Tensor | None]], list[ReferenceResult]]:
        """Runs one layer of the source.

        Returns each state's next `source` and `approximated` hidden states, and the expected results for the `chosen`
        inputs.
        """
        reference, untouched = self.reference, {}

        def advance(state: ProbeState) -> tuple[Tensor, Tensor | None]:
            probe, approximated = state.probe, state.approximated
            run = partial(reference.layer, index, mask=probe.mask, cache_positions=probe.cache_positions)
            outputs = untouched[probe] = run(state.source)
            if approximated is not None:
                approximated = run(approximated, substitution=self.substitution).output
            return outputs.output, approximated

        with reference.loaded(index):
            above = run_together(partial(advance, state) for state in passing)
            unquantized = None
            if self.emulator.options.quantize:
                probe, hidden = chosen[0]
                first = untouched.get(probe) or reference.layer(
                    index, hidden, probe.mask, cache_positions=probe.cache_positions
                )
                unquantized = self._check.to_artifact_form(first.output)
            if reference.round_layer(index, self.rounding) or self.substitution:
                untouched.clear()  # the expected results need the rounded weights and the substitutions
            with_noise = needs_noise(self.measures)
            expected = run_together(
                partial(self._check.expected, index, probe, hidden, untouched.get(probe), with_noise)
                for probe, hidden in chosen
            )
            expected[0].unquantized = unquantized
            return above, expected

    def _run_source_on_all_tokens(self, index: int, inputs: Inputs) -> list[ReferenceResult]:
        """Returns a layer's expected results and their noise, for all tokens."""
        with self.reference.loaded(index):
            self.reference.round_layer(index, self.rounding)
            return run_together(
                partial(self._check.expected, index, probe, hidden, outputs=None, with_noise=True)
                for probe, hidden in inputs
            )

    def _measure(
        self, index: int, references: list[ReferenceResult], run_end_to_end: Callable[[Any], None] = lambda _: None
    ) -> LayerMeasures:
        """Runs a layer's fp32 parity and fp16/bf16 error checks, and returns the measurements.

        It also calls `run_end_to_end` with the artifact's weights. Unless they are quantized, that pass shares its
        matmuls with the fp16/bf16 error check.
        """
        weights = self.unrounded.load_layer(index)
        measures = self.measures.layers[index] = self._check.logic(index, weights, references)
        is_quantized, first = self.emulator.options.quantize is not None, references[0]
        if is_quantized:  # the reference has the same weights as `unrounded`, which may not be quantized
            measures.half_ratio = self._check.half_ratio(index, weights, references)
        if index in self.rewritten_layers:
            del weights
            weights = self.emulator.load_layer(index)
        if not is_quantized:
            passes: list[Callable[[], float | None]] = [
                partial(self._check.half_ratio, index, weights, references),
                partial(run_end_to_end, weights),
            ]
            measures.half_ratio, _ = run_together(passes)
            return measures
        if first.unquantized is not None:
            errors = self._check.measure_quantization_error(
                index, weights, first.probe, first.hidden, first.unquantized
            )
            self.measures.quantization_errors[index] = [errors]
        run_end_to_end(weights)
        return measures

    def _needs_all_tokens(self, layer: LayerMeasures, checked: list[ProbeState]) -> bool:
        """Returns whether the layer must be checked on all tokens, because a value is near a limit or not finite."""
        if is_near_a_limit(self.measures, layer):
            return True
        return any(s.artifact is None or not s.artifact[s.probe.mask].isfinite().all() for s in checked)

    def _run_artifact_layer(
        self,
        index: int,
        passing: list[ProbeState],
        references: list[ReferenceResult],
        arithmetic: Arithmetic,
        scores: ScoreRange,
        weights: Any,
    ) -> None:
        """Runs the emulator's end-to-end hidden states through the layer, and adds the attention scores to `scores`."""
        exact, margins = Arithmetic(torch.float32), {}

        def advance(state: ProbeState) -> None:
            if state.decoded is not None:
                state.decoded = run_layer(self.emulator, weights, index, state.probe, state.decoded, exact).output
            if state.artifact is not None:
                emulated = run_layer(self.emulator, weights, index, state.probe, state.artifact, arithmetic, scores)
                state.artifact = emulated.output
                if emulated.routing_margin is not None:
                    margins[state.probe] = emulated.routing_margin
                if not emulated.attention[state.probe.mask].isfinite().all():
                    self.measures.note_non_finite(Place(stage="attention", layer=index))

        run_together(partial(advance, state) for state in passing)
        # How far each router's margin has moved from its fp32 value.
        moved = [
            (margins[probe] - expected.routing_margin)[probe.mask].abs().nan_to_num(nan=0, posinf=0)
            for expected in references
            if (probe := expected.probe) in margins and expected.routing_margin is not None
        ]
        drift = float(torch.cat(moved).median()) if moved else 0.0
        for state in passing:
            if state.probe in margins:
                ties = find_router_ties(margins[state.probe], arithmetic.dtype, drift)
                state.ties = ties if state.ties is None else state.ties | ties

    def _note_non_finite(self, place: Place) -> None:
        if any(s.artifact is not None and not s.artifact[s.probe.mask].isfinite().all() for s in self.states):
            self.measures.note_non_finite(place)
