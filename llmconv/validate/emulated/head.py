"""Checks lm_head: the precision check on the end-to-end logits, and the fp32 parity check on lm_head alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from llmconv.emulation.arithmetic import Arithmetic
from llmconv.emulation.emulator import Weights
from llmconv.reference.modes import add_jitter
from llmconv.reference.rounding import Rounding
from llmconv.report import Place
from llmconv.source.weights.tensors import all_finite
from llmconv.validate.distances import LOGITS_AT_A_TIME, apply_in_blocks, logit_error, logit_offset
from llmconv.validate.emulated.layer import LayerCheck
from llmconv.validate.emulated.reuse import EarlierWork, ProbeState
from llmconv.validate.measures import KlAccumulator, Measures, StageComparison
from llmconv.validate.probes.sequences import Probe
from llmconv.validate.probes.subsampling import HEAD_SAMPLE, spread_by_norm

HEAD = Place(stage="head")

Head = Callable[..., Tensor]


@dataclass(frozen=True)
class HeadCheck:
    """Adds lm_head's measurements to `measures`. `states` contains the outputs of the last layer."""

    sides: LayerCheck
    rounding: Rounding
    states: list[ProbeState]
    measures: Measures
    earlier: EarlierWork

    def run(self, is_rewritten: bool) -> None:
        """Runs the two checks. If lm_head `is_rewritten`, each check loads a copy, so they run one after the other."""
        tokens_per_chunk = max(1, LOGITS_AT_A_TIME // self.sides.emulator.spec.vocab)
        non_layer = self.sides.emulator.load_non_layer("head")
        with self.sides.reference.head() as source_head:
            self._check_precision(source_head, non_layer, tokens_per_chunk)
        del source_head  # unmaps the matrix, which a rewrite maps again
        if is_rewritten:
            del non_layer
            non_layer = self.sides.unrounded.load_non_layer("head")
        with self.sides.reference.head() as source_head:
            self._check_parity(source_head, non_layer, tokens_per_chunk)

    def _check_precision(self, source_head: Head, non_layer: Weights, chunk: int) -> None:
        emulator, measures = self.sides.emulator, self.measures
        approximation, offsets = KlAccumulator(), []
        for state in (state for state in self.states if state.end_to_end):
            probe = state.probe
            for number, tokens in enumerate(probe.mask.nonzero().split(chunk)):
                where = tuple(tokens.T)
                source, offset, approximated = self.earlier.get_or_compute(
                    ("logits", probe, number), partial(self._compute_source_logits, source_head, state, where)
                )
                offsets.append(offset)
                approximation.extend(approximated)
                if state.artifact is not None:
                    logits = emulator.logits(non_layer, state.artifact[where], emulator.arithmetic())
                    measures.kl.include(probe, logits, source, probe.positions[where])
                    if not all_finite(logits):
                        measures.note_non_finite(HEAD)
        measures.logit_offset = float(torch.cat(offsets).nanmedian())  # a zero embedding can give 0 / 0
        measures.approximation = approximation.precision() if self.sides.substitution else None

    def _compute_source_logits(
        self, source_head: Head, state: ProbeState, where: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, KlAccumulator]:
        """Returns the source's logits, each token's logit offset, and the KL that the allowed approximations cause."""
        source, approximation = source_head(state.source[where]), KlAccumulator()
        if state.approximated is not None and not state.probe.emulator_only:
            approximated = source_head(state.approximated[where], substitution=self.sides.substitution)
            approximation.include(state.probe, approximated, source, state.probe.positions[where])
        return source, apply_in_blocks(logit_offset, source), approximation

    def _check_parity(self, source_head: Head, non_layer: Weights, chunk: int) -> None:
        states = [state for state in self.states if state.probe.every_layer and not state.probe.emulator_only]
        tokens = torch.cat([state.source[state.probe.mask] for state in states])
        if self.measures.sampled:
            tokens = spread_by_norm(tokens, HEAD_SAMPLE)
        unrounded = self.sides.unrounded

        def compare(with_noise: bool) -> StageComparison:
            head = StageComparison(HEAD)
            for number, hidden in enumerate(tokens.split(chunk)):
                wanted, noise = self.earlier.get_or_compute(
                    ("head", number, with_noise), partial(self._compute_expected, source_head, hidden, with_noise)
                )
                found = unrounded.logits(non_layer, self.sides.to_artifact_form(hidden), Arithmetic(torch.float32))
                mask = torch.ones(1, len(hidden), dtype=torch.bool, device=hidden.device)
                probe = Probe("head", mask.long(), mask, prompt_length=1)  # the ids are placeholders
                head.include(probe, logit_error(found, wanted)[None], noise)
            return head

        self.measures.head = compare(with_noise=False)
        if self.measures.head.failed:  # noise only raises the threshold
            self.measures.head = compare(with_noise=True)

    def _compute_expected(self, source_head: Head, hidden: Tensor, with_noise: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the logits of the source's rounded lm_head, and with `with_noise` each token's noise."""
        run = partial(source_head, rounding=self.rounding, substitution=self.sides.substitution)
        wanted = run(hidden)
        return wanted, logit_error(run(add_jitter(hidden)), wanted)[None] if with_noise else None
