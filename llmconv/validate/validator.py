"""Runs the checks in order, and gathers them into a report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from llmconv import progress
from llmconv.errors import ArtifactError, MachineError
from llmconv.options import Level
from llmconv.report import Finding, Place, Report
from llmconv.runtimes.emulation import open_emulator
from llmconv.runtimes.emulator import Emulator
from llmconv.runtimes.interface import RealRuntime, Run
from llmconv.runtimes.neuron.classes import token_buckets
from llmconv.runtimes.neuron.costs import LONGEST_PROMPT
from llmconv.runtimes.neuron.emulator import NeuronEmulator
from llmconv.validate.agreement import check_agreement, run_of
from llmconv.validate.judgement import finding, judge, layer_figures
from llmconv.validate.levels import check_device, choose_level, real_runtime
from llmconv.validate.measures import Measures
from llmconv.validate.method import Method
from llmconv.validate.probes import Texts, build_probes
from llmconv.validate.reference import Reference
from llmconv.validate.settings import allowed_substitution, check_settings
from llmconv.validate.structure import check_tensors
from llmconv.validate.subject import Subject
from llmconv.validate.sweep import Sweep

BLUNT_THRESHOLD = 0.05  # a logic limit above this tells little, and the report says so
NEVER_STARTED = ("kernel-build", "gpu-memory")  # these say nothing of the artifact, as a crash or a hang might
SIZES = ("layers", "hidden", "heads", "head_dim", "vocab", "projected_dim")


def validate(subject: Subject, method: Method) -> tuple[Report, Measures | None]:
    """Judge the folder as it is. The report's verdict is left for `conclude` to give."""
    report = Report(verdict="error")
    with torch.no_grad(), _full_f32():
        try:
            return report, _check(subject, method, report)
        except ArtifactError as error:
            report.findings.append(finding(error.code, "error", "structure", error.message))
            return report, None


def _check(subject: Subject, method: Method, report: Report) -> Measures | None:
    plan, device = subject.plan, check_device()
    options, wanted = plan.options, plan.spec
    emulator = open_emulator(subject.folder, options, device)
    report.findings += check_settings(wanted, emulator, subject.foreign)
    findings, right = check_tensors(subject, emulator.files)
    report.findings += findings
    if any(getattr(wanted, size) != getattr(emulator.spec, size) for size in SIZES) or _short_table(emulator):
        report.not_checked.append("No probe was run: the artifact's sizes are not the source's.")
        report.findings.append(finding("sizes-differ", "error", "structure", report.not_checked[-1]))
        return None

    tokenizer = subject.source.checkpoint.tokenizer()
    texts, padding = Texts(tokenizer, wanted.vocab), _left_padding(emulator)
    boundaries = [*token_buckets(options.max_length), *filter(None, set(wanted.windows))]
    runtime = real_runtime(options, method.neuron_python)
    probes = build_probes(texts, options, padding, method.prompts, real=True)
    runs = [run_of(probe, options, boundaries) for probe in probes]
    level, passed_over = choose_level(method.level, runtime, emulator.spec, options, runs)
    if method.thorough:
        probes = [replace(probe, deep=True) for probe in probes]
    elif level == "emulator":
        probes = build_probes(texts, options, padding, method.prompts, real=False)

    overrides = subject.unrounded(right)
    substitution = allowed_substitution(wanted, emulator)
    sweep = Sweep(
        Reference(subject.source.checkpoint, device),
        emulator,
        type(emulator)(emulator.files.overridden(overrides), device),
        {output.place.layer for output in plan.outputs() if output.name in overrides},
        subject.rounding,
        substitution,
    )
    # ALiBi grows with the position and is added in half precision, so there precision falls along the row.
    whole = level != "emulator" or (wanted.positions == "alibi" and options.dtype != "f32")
    measures = sweep.run([probe.to(device) for probe in probes], whole)
    report.evidence.append("emulator")
    explained = {f.place.layer for f in report.findings if f.place}
    for place, error in measures.unloadable:
        if place.layer not in explained:
            report.findings.append(finding(error.code, "error", "structure", error.message, place))
        report.not_checked.append(f"{_stage_name(place)} could not be loaded, so nothing ran end to end.")
    report.findings += judge(measures, emulator, substitution) + passed_over
    report.stages = [stage.figures() for stage in measures.stages()]
    report.layers = layer_figures(measures, emulator)
    report.precision = measures.precision

    if level != "emulator" and all(f.severity != "error" for f in report.findings):
        try:
            _run_for_real(runtime, level, subject, sweep, runs, report)
        except MachineError as error:
            if method.level != "auto" or error.code not in NEVER_STARTED:
                raise
            report.evidence.remove(level)
            message = f"The {level} check was passed over. {error}"
            report.findings.append(Finding(code=f"{level}-cannot-start", severity="info", message=message))
    report.not_checked += _not_checked(sweep, report.evidence, tokenizer is not None)
    return measures


def _run_for_real(
    runtime: RealRuntime, level: Level, subject: Subject, sweep: Sweep, runs: list[Run], report: Report
) -> None:
    if sweep.emulator.device.type == "cuda":
        torch.cuda.empty_cache()
    report.evidence.append(level)
    try:
        with progress.step(f"Running the probes ({level})"):
            observed = runtime.observe(level, subject.folder, subject.plan.options, runs)
    except ArtifactError as error:
        report.findings.append(finding(error.code, "error", "agreement", error.message))
        return
    run, findings = check_agreement(sweep, level, runs, observed)
    report.runs.append(run)
    report.findings += findings
    if warning := observed.details.get("warning"):
        report.findings.append(Finding(code="untested-runtime", severity="warning", message=warning))


def _stage_name(place: Place) -> str:
    return f"The {place.stage}" if place.layer is None else f"Layer {place.layer}"


def _short_table(emulator: Emulator) -> bool:
    return emulator.spec.positions == "learned" and emulator.options.max_length > (emulator.spec.max_positions or 0)


def _left_padding(emulator: Emulator) -> bool:
    return not isinstance(emulator, NeuronEmulator) or emulator.recipe.left_padding


def _not_checked(sweep: Sweep, evidence: list[Level], has_text: bool) -> Iterator[str]:
    emulator, options, probes = sweep.emulator, sweep.emulator.options, [stream.probe for stream in sweep.streams]
    if "device" not in evidence:
        hardware = (
            "AWS's compiler and Neuron hardware" if options.target == "neuron" else "DeepSpeed's kernels on a GPU"
        )
        yield f"{hardware}: use --check device."
    deepest = max(probe.ids.shape[1] for probe in probes if probe.deep)
    if deepest < options.max_length:
        yield f"Past {deepest} tokens, layer-by-layer checks ran only on the first layer of each kind: use --thorough."
    if max(stream.probe.ids.shape[1] for stream in sweep.streams if stream.whole) < options.max_length:
        yield f"End-to-end precision past {deepest} tokens: use --thorough."
    if options.target == "neuron" and options.max_length > LONGEST_PROMPT:
        yield f"Prompts of more than {LONGEST_PROMPT:,} tokens, for which the library may pick another kernel."
    if not _left_padding(emulator):
        yield "Left padding, which this artifact's limits rule out."
    if not has_text:
        yield "Real text: the source has no tokenizer, so the probes were seeded random ids."
    if any(p.name.startswith("prompt ") and p.ids.shape[1] == options.max_length for p in probes):
        yield f"Anything in your prompts past {options.max_length} tokens."
    if blunt := [stage for stage in sweep.measures.stages() if stage.threshold > BLUNT_THRESHOLD]:
        yield f"Small logic faults in {blunt[0].place}, where the source's own f32 noise is large."


@contextmanager
def _full_f32() -> Iterator[None]:
    """TF32 would drown the logic check."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
