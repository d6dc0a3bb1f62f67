"""Decides whether a later check's result replaces the one that an artifact holds."""

from pathlib import Path

from llmconv.release.manifest import Manifest
from llmconv.release.seal import record
from llmconv.report import Finding, Report
from llmconv.verdict import STRICT, strength

RECORDED = Finding(code="recorded", severity="info", message="This result is now recorded in the artifact.")
SIGNATURE_REMOVED = Finding(
    code="signature-removed",
    severity="info",
    message="The signature covered the old result, and was removed. Sign again with `llmconv publish --sign KEY`.",
)


def record_if_due(folder: Path, report: Report, manifest: Manifest) -> list[Finding]:
    """Records the report unless `_obstacle` objects, and returns the notes that say what was done."""
    if reason := _obstacle(report, manifest):
        return [Finding(code="not-recorded", severity="info", message=f"The artifact was left as it is: {reason}.")]
    was_signed = record(folder, report.model_copy(update={"source": manifest.source}), checked=manifest)
    return [RECORDED, SIGNATURE_REMOVED] if was_signed else [RECORDED]


def _obstacle(report: Report, manifest: Manifest) -> str | None:
    """A failure is always recorded, and stays, unless it may only mean that these are the wrong files or source."""
    if any(f.severity == "error" and f.check in ("digests", "structure", "text") for f in report.findings):
        return "the files are not those of the manifest and the source"
    # A failure that is only --strict's is a warning underneath: stronger evidence clears it, and it hides no other.
    if report.verdict == "fail" and STRICT not in report.findings:
        return None
    if manifest.verdict == "fail" and STRICT not in manifest.findings:
        return "it has failed an earlier check, and only a new conversion clears that"
    if report.verdict == "fail":
        return None
    new, old = strength(report.evidence), strength(manifest.evidence)
    if new < old or (new == old and manifest.verdict in ("warn", "fail") and report.verdict != manifest.verdict):
        return f"its verdict, {manifest.verdict}, rests on evidence that is no weaker ({', '.join(manifest.evidence)})"
    return None
