"""Validates an artifact that already exists, as its files are."""

from pathlib import Path
from typing import Any

from llmconv.convert.repairs import read_repairs
from llmconv.errors import ArtifactError, InputError, UnsupportedError
from llmconv.options import Options, parse_dtype
from llmconv.pipeline.choices import checked
from llmconv.pipeline.foreign import foreign_subject
from llmconv.pipeline.verdict import conclude
from llmconv.policies.binding import Source, open_source
from llmconv.release.manifest import MANIFEST, Manifest, read_manifest
from llmconv.release.seal import record
from llmconv.release.verify import digest_findings
from llmconv.report import Finding, Report
from llmconv.runtimes.deepspeed.files import NON_TP
from llmconv.runtimes.files import CONFIG
from llmconv.validate.levels import real_runtime, require_level
from llmconv.validate.method import Method
from llmconv.validate.subject import Subject
from llmconv.validate.validator import validate

STRENGTH = ("emulator", "graph", "device")


def recheck(
    folder: Path, model: Any, revision: str | None, given: dict[str, Any], method: Method, recording: bool
) -> Report:
    """`given` holds the Options fields that the user named, or None for each."""
    if method.level == "none":
        raise InputError("bad-option", "validate has nothing to do with --check none. `llmconv verify` checks digests.")
    if not folder.is_dir():
        raise InputError("no-artifact", f"{folder} is not a folder. Check the path.")
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else None
    if manifest is None:
        source, findings = _foreign_source(folder, model, revision, recording), []
    else:
        options = _options(folder, manifest, given)
        source = open_source(model, revision) if model is not None else _recorded_source(manifest)
        findings = digest_findings(folder, manifest)
    try:
        if manifest is None:
            subject, findings = foreign_subject(folder, source, given)
        else:
            subject = Subject.converted(source, folder, options, read_repairs(folder))
    except (ArtifactError, UnsupportedError) as error:  # the second: these files cannot be this source's
        findings.append(Finding(code=error.code, severity="error", message=error.message, check="structure"))
        return Report(
            verdict="fail", artifact=str(folder.resolve()), findings=findings, source=source.checkpoint.identity
        )

    report = _judged(subject, method, findings)
    if manifest and recording:
        report.findings.append(_recorded(folder, report, manifest))
    report.artifact, report.load_lines = str(folder.resolve()), subject.plan.load_lines(str(folder))
    return report


def _options(folder: Path, manifest: Manifest, given: dict[str, Any]) -> Options:
    fields = manifest.options.model_dump()
    given = {name: parse_dtype(v) if name == "dtype" else v for name, v in given.items() if v is not None}
    for name, value in given.items():
        if name != "max_kl" and value != fields[name]:
            raise InputError(
                "bad-option",
                f"{folder} was built with {name} {fields[name]}, and not {value}. --tp, --amp, --n-positions and "
                "--batch-size are for folders with no manifest: leave them out, or convert again.",
            )
    return checked(**fields | given)


def _recorded_source(manifest: Manifest) -> Source:
    identity = manifest.source
    if Path(identity.location).is_absolute() and not Path(identity.location).is_dir():
        raise InputError(
            "no-source", f"The artifact was made from {identity.location}, which is not here. Give --source."
        )
    return open_source(identity.location, identity.revision)


def _judged(subject: Subject, method: Method, findings: list[Finding]) -> Report:
    plan = subject.plan
    if method.level in ("graph", "device"):
        require_level(method.level, real_runtime(plan.options, method.neuron_python), plan.spec, plan.options)
    method.require_tokenizer(subject.source.checkpoint.tokenizer())
    checks, _ = validate(subject, method)
    subject.source.checkpoint.check_unchanged()
    checks.findings += findings
    return conclude(checks, subject.source, plan)


def _recorded(folder: Path, report: Report, manifest: Manifest) -> Finding:
    """A failure is always recorded, and stays, unless it may only mean that these are the wrong files or source."""
    new, old = (max(map(STRENGTH.index, result.evidence), default=-1) for result in (report, manifest))
    if any(f.severity == "error" and f.check in ("digests", "structure") for f in report.findings):
        reason = "the files are not those of the manifest and the source"
    elif report.verdict != "fail" and manifest.verdict == "fail":
        reason = "it has failed an earlier check, and only a new conversion clears that"
    elif report.verdict != "fail" and (
        new < old or (new == old and (report.verdict, manifest.verdict) == ("pass", "warn"))
    ):
        reason = (
            f"its verdict, {manifest.verdict}, rests on evidence that is no weaker ({', '.join(manifest.evidence)})"
        )
    else:
        record(folder, report.model_copy(update={"source": manifest.source}), checked=manifest)
        return Finding(code="recorded", severity="info", message="This result is now recorded in the artifact.")
    return Finding(code="not-recorded", severity="info", message=f"The artifact was left as it is: {reason}.")


def _foreign_source(folder: Path, model: Any, revision: str | None, recording: bool) -> Source:
    if (folder / NON_TP).exists() or not (folder / CONFIG).exists():
        advice = "and is no Neuron checkpoint. Check the path, or convert again"
    elif recording:
        advice = "so there is nothing to record in. Leave out --record"
    elif model is None:
        advice = "so its source is unknown. Give it with --source"
    else:
        return open_source(model, revision)
    raise InputError("no-manifest", f"{folder} has no {MANIFEST}, {advice}.")
