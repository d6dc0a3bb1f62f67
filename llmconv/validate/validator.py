"""Runs the checks in order for every target, and assembles the report."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from llmconv.convert.plan import Name, Plan
from llmconv.emulation.files import ArtifactFiles
from llmconv.errors import ArtifactError
from llmconv.numerics import disable_tf32
from llmconv.policies.binding import Source
from llmconv.report import Finding, Report, current_time
from llmconv.source.page_cache import evict_while_checking
from llmconv.text.example import build_example
from llmconv.text.overrides import predict_override
from llmconv.transformers_compat import require_model_names
from llmconv.validate import rules
from llmconv.validate.levels import get_check_device
from llmconv.validate.measures import CheckResults, Measures, ModelCheck
from llmconv.validate.prose_loss import check_prose_loss
from llmconv.validate.quantization import summarize_quantization
from llmconv.validate.request import ArtifactUnderTest, CheckOptions
from llmconv.verdict import apply_verdict

if TYPE_CHECKING:
    from llmconv.validate.emulated.reuse import EarlierWork

SNIPPET_FOLDER = "."  # the manifest's code snippet runs inside the artifact, so it survives a move

COMPILED_NOT_RUN = Finding(
    code="compiled-not-run",
    severity="warning",
    message=(
        "The compiled graphs have not run on a Neuron device. "
        "On a Neuron instance, run `llmconv validate --check device --record` on this artifact."
    ),
)
NO_TOKENIZER = Finding(
    code="no-tokenizer",
    severity="info",
    message="The source has no tokenizer, so the artifact takes only token ids. To add a tokenizer, use --tokenizer.",
)


def validate(
    tested: ArtifactUnderTest,
    check_options: CheckOptions,
    earlier: "EarlierWork | None" = None,
    other_findings: Iterable[Finding] = (),
) -> tuple[Report, Measures | None]:
    """Checks the folder as it is. Returns the report with its verdict, and the measurements if any probe ran.

    `earlier` has the results of the previous attempt, which a check after a repair can reuse.
    """
    results = CheckResults()
    with _run_as_check(results), _open_files(tested) as files:
        _run_checks(tested, files, check_options, earlier, results)
    results.findings += other_findings
    return assemble_report(tested.source, tested.plan, results), results.measures


def check_files(tested: ArtifactUnderTest, check_options: CheckOptions) -> list[Finding]:
    """Runs only the checks that need no forward pass, and returns their findings."""
    results = CheckResults()
    with _run_as_check(results), _open_files(tested) as files:
        _run_static_checks(tested, files, check_options, None, results)
    return results.findings


@contextmanager
def _run_as_check(results: CheckResults) -> Iterator[None]:
    """Turns off gradients and TF32, and turns an `ArtifactError` into a finding."""
    with torch.no_grad(), disable_tf32():
        try:
            yield
        except ArtifactError as error:
            results.findings.append(rules.finding(error.code, "error", "structure", error.message))


@contextmanager
def _open_files(tested: ArtifactUnderTest) -> Iterator[ArtifactFiles]:
    """Yields the artifact's files. If memory is tight, finished tensors are evicted from the page cache."""
    require_model_names()
    files = tested.open_files()
    with evict_while_checking(tested.source.checkpoint, files):
        yield files


def _run_static_checks(
    tested: ArtifactUnderTest,
    files: ArtifactFiles,
    check_options: CheckOptions,
    earlier: "EarlierWork | None",
    results: CheckResults,
) -> tuple[ModelCheck, set[Name]]:
    """Runs the checks that need no forward pass. Returns the model check and the names of the correct tensors."""
    # All this imports transformers' models, which takes seconds that `--check none` need not spend.
    from llmconv.validate.emulated.check import EmulatedCheck
    from llmconv.validate.emulated.reuse import EarlierWork
    from llmconv.validate.huggingface.check import HuggingFaceCheck
    from llmconv.validate.static.contents import check_contents

    earlier = earlier or EarlierWork()
    emulator = tested.target.emulator(files, get_check_device())
    check: ModelCheck
    if emulator is None:
        check = HuggingFaceCheck(tested, files, check_options, get_check_device())
    else:
        check = EmulatedCheck(tested, emulator, check_options, earlier)

    results.findings += check.compare_settings()
    return check, check_contents(tested, files, check_options, results, earlier)


def _run_checks(
    tested: ArtifactUnderTest,
    files: ArtifactFiles,
    check_options: CheckOptions,
    earlier: "EarlierWork | None",
    results: CheckResults,
) -> None:
    check, correct_tensors = _run_static_checks(tested, files, check_options, earlier, results)
    from llmconv.validate.external_quantized import LESS_LOSS_ADVICE, is_quantized_folder, judge_quantized_folder
    from llmconv.validate.static.contents import text_not_checked  # imported late: it loads transformers' models

    options = tested.plan.options
    measures = results.measures = check.measure(correct_tensors, results)
    if measures is None:
        return
    results.evidence.append(measures.evidence)
    _report_unloadable_stages(measures, results)
    findings, advice = rules.judge(measures), None
    if is_quantized_folder(tested):
        findings, advice = judge_quantized_folder(tested, measures, findings), f"{tested.advice} {LESS_LOSS_ADVICE}"
    elif options.quantize:
        has_bug = CheckResults([*results.findings, *findings]).has_bug
        findings = rules.explain_quantization_loss(findings, options, has_bug)
    elif rules.only_precision_is_low([*results.findings, *findings], options):
        # Judge again with the KL of transformers' own run, which shows whether the dtype is the cause.
        measures.transformers_kl = check.transformers_kl()
        findings = rules.judge(measures)
    results.findings += findings
    results.findings += check_prose_loss(tested.source.checkpoint, measures.kl.prose_loss)
    if tested.source.checkpoint.adapter and not measures.unloadable and not results.has_error:
        measures.base_kl = check.base_kl()
        results.findings += rules.judge_fine_tune(measures.precision(), options, advice)
    results.prompts = rules.prompt_results(check_options.prompts, measures.kl.by_prompt())
    results.findings += rules.judge_prompts(results.prompts, options, advice)
    check.run_on_runtime(results)

    results.not_checked += [*check.not_checked(results), *tested.plan.not_checked]
    results.not_checked += rules.list_loose_thresholds(measures.stages())
    results.not_checked += text_not_checked(tested, check.probes, check.server_tokens)


def _report_unloadable_stages(measures: Measures, results: CheckResults) -> None:
    """Records each stage that could not be loaded. Adds an error unless another error already names that place."""
    error_places = [finding.place for finding in results.findings if finding.place and finding.severity == "error"]
    explained_layers = {place.layer for place in error_places if place.layer is not None}
    for place, error in measures.unloadable:
        if place not in error_places and place.layer not in explained_layers:
            results.findings.append(rules.finding(error.code, "error", "structure", error.message, place))
        stage = str(place) if place.layer is None else f"layer {place.layer}"
        results.not_checked.append(f"End-to-end precision: {stage} could not be loaded.")


def assemble_report(source: Source[Any], plan: Plan, results: CheckResults | None) -> Report:
    """Returns the report of a conversion or a validation, with its verdict. `results` is None if no check ran."""
    checkpoint, tokenizer_files = source.checkpoint, source.checkpoint.tokenizer_files
    checks = results or CheckResults(not_checked=["Everything: no check was run."])
    errors = [finding for finding in checks.findings if finding.severity == "error"]
    findings = [*checks.findings, *plan.findings, *checkpoint.findings]
    passed_on_device = not errors and any(run.level == "device" for run in checks.runs)
    if not passed_on_device:
        findings += plan.until_device_run
        if plan.options.compiled:
            findings.append(COMPILED_NOT_RUN)
    if any(finding.check in ("half-arithmetic", "precision") for finding in errors):
        findings += plan.on_precision_failure
    if not tokenizer_files.vocabularies and not tokenizer_files.load_error:
        findings.append(NO_TOKENIZER)
    if results:
        findings += _check_tokenizer_size(source)
    else:  # otherwise, the text check has reported what the written files do
        findings += predict_override(tokenizer_files, plan.documents.get("config.json", {}))

    measures = checks.measures
    report = Report(
        verdict="error",  # a placeholder until `apply_verdict`
        verdict_time=current_time(),
        evidence=[*checks.evidence],
        runtime_class=plan.runtime_class,
        findings=findings,
        precision=measures.precision() if measures else None,
        quantization=summarize_quantization(plan, checks),
        prompts=checks.prompts,
        text=checks.text,
        source=checkpoint.identity,
        options=plan.options,
        rewrites=[checkpoint.adapter.rewrite, *plan.rewrites] if checkpoint.adapter else plan.rewrites,
        stages=[stage.figures(measures.measures_parity) for stage in measures.stages()] if measures else [],
        layers=rules.layer_figures(measures) if measures else [],
        runs=checks.runs,
        thorough=measures is not None and measures.thorough,
        not_checked=checks.not_checked,
        limits=plan.limits,
        load_lines=plan.build_all_load_snippets(SNIPPET_FOLDER),
        example=build_example(plan.build_all_load_snippets(None), plan.text, tokenizer_files, plan.options.max_length),
        serve_lines=plan.serve_lines,
    )
    return apply_verdict(report)


def with_load_snippet(report: Report, plan: Plan, folder: Path) -> Report:
    """Returns the report with code that loads the artifact from `folder`, as the user spelled that path."""
    snippets = {
        "load_lines": plan.build_all_load_snippets(str(folder)),
        "short_load_lines": plan.load_lines(str(folder)),
    }
    return report.model_copy(update=snippets)


def _check_tokenizer_size(source: Source[Any]) -> Iterator[Finding]:
    tokenizer, rows = source.checkpoint.tokenizer(), source.checkpoint.text_config.vocab_size
    if tokenizer is not None and len(tokenizer) > rows:
        yield Finding(
            code="tokenizer-too-large",
            severity="warning",
            message=f"The tokenizer has {len(tokenizer):,} tokens, but the embedding matrix has only {rows:,} rows, "
            "so some text cannot be run. If tokens were added in training, call resize_token_embeddings() and save "
            "the model again.",
        )
