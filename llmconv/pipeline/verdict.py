"""From findings to the verdict, the same way for a conversion and for a later check."""

from collections.abc import Iterator

from llmconv.convert.neuron import GPTJ_MASK
from llmconv.convert.plan import Plan
from llmconv.policies.binding import Source
from llmconv.report import Finding, Report, verdict_of

README_FOLDER = "."  # the artifact's own README loads it from inside, wherever it has been moved
_SEVERITIES = ("error", "warning", "info")

COMPILED_NOT_RUN = Finding(
    code="compiled-not-run",
    severity="warning",
    message="No device has run the compiled graphs. On the instance, run `llmconv validate --check device --record`.",
)
NEOX_SCORES = Finding(
    code="neox-scores",
    severity="info",
    message="Written as GPT-NeoX, GPT-J has its attention scores computed at --amp, and not in f32. If they are the "
    "cause, the ways out are --amp bf16 and --keep-architecture.",
)
STRICT = Finding(code="strict", severity="error", message="--strict makes any warning a failure.")


def conclude(checks: Report | None, source: Source, plan: Plan) -> Report:
    """`checks` is None where none ran."""
    report = checks or Report(verdict="unchecked", not_checked=["Everything: no check was run."])
    findings = [*report.findings, *plan.findings, *source.checkpoint.findings]
    if plan.options.compile:
        findings.append(COMPILED_NOT_RUN)
    if checks:
        findings += _tokenizer_findings(source)
    if any(run.level == "device" for run in report.runs) and verdict_of(findings) != "fail":
        findings = [finding for finding in findings if finding not in (GPTJ_MASK, COMPILED_NOT_RUN)]
    numeric = any(f.severity == "error" and f.check in ("half-arithmetic", "precision") for f in findings)
    if numeric and any(rewrite.name == "gptj-as-neox" for rewrite in plan.rewrites):
        findings.append(NEOX_SCORES)
    places = [finding.place for finding in findings if finding.severity == "error" and finding.place]
    return report.model_copy(
        update={
            "verdict": verdict_of(findings) if checks else "unchecked",
            "findings": sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity)),
            "first_fault": min(places, key=lambda place: place.order(), default=None),
            "runtime_class": plan.runtime_class,
            "source": source.checkpoint.identity,
            "options": plan.options,
            "rewrites": plan.rewrites,
            "limits": plan.limits,
            "load_lines": plan.load_lines(README_FOLDER),
        }
    )


def under_strict(report: Report, strict: bool) -> Report:
    if not strict or report.verdict != "warn":
        return report
    return report.model_copy(update={"verdict": "fail", "findings": [STRICT, *report.findings]})


def _tokenizer_findings(source: Source) -> Iterator[Finding]:
    tokenizer, rows = source.checkpoint.tokenizer(), source.model.spec.vocab
    if tokenizer is not None and len(tokenizer) > rows:
        yield Finding(
            code="tokenizer-too-large",
            severity="warning",
            message=f"The tokenizer has {len(tokenizer):,} entries, and the embedding only {rows:,} rows, so some text "
            "cannot be run. If tokens were added in training, resize the embedding and save the model again.",
        )
