"""The one rule that turns findings and evidence into a verdict, and the one ranking of evidence."""

from collections.abc import Iterable

from llmconv.options import Level
from llmconv.report import Finding, Report, Verdict

STRICT = Finding(code="strict", severity="error", message="--strict makes any warning a failure.")

_STRENGTH: dict[Level, int] = {"emulator": 1, "transformers": 1, "graph": 2, "device": 3}
_BEST_FIRST: tuple[Verdict, ...] = ("pass", "warn", "unchecked", "fail")
_SEVERITIES = ("error", "warning", "info")


def strength(evidence: Iterable[Level]) -> int:
    """The rank of the strongest level. Higher is stronger, and no evidence at all is 0."""
    return max((_STRENGTH[level] for level in evidence), default=0)


def badness(verdict: Verdict) -> int:
    """The rank of a verdict that was reached. Lower is better."""
    return _BEST_FIRST.index(verdict)


def judged(report: Report, findings: Iterable[Finding] = (), *, strict: bool = False) -> Report:
    """The report with `findings` added ahead of its own, and the verdict and first fault that follow from them.

    A report that has no verdict yet says `error`. One that has a verdict is never given a better one.
    """
    ordered = sorted([*findings, *report.findings], key=lambda finding: _SEVERITIES.index(finding.severity))
    severities = {finding.severity for finding in ordered}
    verdict: Verdict = "warn" if "warning" in severities else "pass"
    if "error" in severities:
        verdict = "fail"
    elif strict and "warn" in (verdict, report.verdict):
        verdict, ordered = "fail", [STRICT, *ordered]
    elif not report.evidence:
        verdict = "unchecked"
    if report.verdict != "error":
        verdict = max(verdict, report.verdict, key=badness)
    places = [finding.place for finding in ordered if finding.severity == "error" and finding.place]
    first_fault = min(places, key=lambda place: place.order(), default=None)
    return report.model_copy(update={"verdict": verdict, "findings": ordered, "first_fault": first_fault})


def failed(findings: Iterable[Finding]) -> Report:
    """The report of an artifact that these errors ruled out before any check could run."""
    return judged(Report(verdict="error"), findings)
