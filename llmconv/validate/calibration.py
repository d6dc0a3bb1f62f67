"""Decides which repair a result calls for, and measures what that repair needs."""

import torch

from llmconv import progress
from llmconv.convert.repairs import Repairs, still_channels
from llmconv.report import Report
from llmconv.runtimes.arithmetic import Arithmetic
from llmconv.runtimes.emulation import open_emulator
from llmconv.validate.judgement import LARGE_SCORE, blames_scores
from llmconv.validate.measures import Measures
from llmconv.validate.probes import Texts, calibration_probe
from llmconv.validate.reference import Reference
from llmconv.validate.subject import Subject
from llmconv.validate.sweep import run_layer

LARGE_OFFSET = 2.0  # a token's mean logit over the spread of its logits
PRECISION_CODES = {"precision-low", "precision-lost"}


def next_repairs(subject: Subject, report: Report, measures: Measures | None, done: Repairs) -> Repairs | None:
    """`done` and one more repair, or None if none is called for."""
    faults = [finding for finding in report.findings if finding.severity != "info"]
    if measures is None or any(finding.check == "structure" for finding in faults):
        return None
    codes, spec, options = {finding.code for finding in faults}, subject.plan.spec, subject.plan.options
    neuron = options.target == "neuron"
    large = max(layer.scores.peak for layer in measures.layers.values()) > LARGE_SCORE
    has_slot = still_channels(spec).any() and ("qkv" in spec.biases or not neuron)
    if done.key_means is None and has_slot and large and (any(map(blames_scores, faults)) or codes & PRECISION_CODES):
        return done.model_copy(update={"key_means": key_means(subject)})
    # DeepSpeed's logits are f32 already.
    half_logits = neuron and options.dtype != "f32"
    offset = measures.logit_offset > LARGE_OFFSET and not spec.tied
    if not done.centre_head and half_logits and offset and codes & PRECISION_CODES:
        return done.model_copy(update={"centre_head": True})
    return None


@torch.no_grad()
def key_means(subject: Subject) -> list[list[float]]:
    """Each layer's mean key on the source's own hidden states. Always on the CPU, so that a GPU changes no bit."""
    checkpoint, options, cpu = subject.source.checkpoint, subject.plan.options, torch.device("cpu")
    emulator, reference = open_emulator(subject.folder, options), Reference(checkpoint, cpu)
    probe = calibration_probe(Texts(checkpoint.tokenizer(), emulator.spec.vocab), options.max_length)
    with reference.embedding() as embed:
        hidden = embed(probe.ids, probe.positions)
    means = []
    with progress.step("Calibrating a repair", emulator.spec.layers) as advance:
        for index in range(emulator.spec.layers):
            keys = run_layer(emulator, emulator.load_layer(index), index, probe, hidden, Arithmetic(torch.float32)).keys
            means.append((keys[0].mean(0) * still_channels(emulator.spec)).tolist())
            with reference.loaded(index):
                hidden = reference.layer(index, hidden, probe.mask).output
            advance(1)
    return means
