"""Validates an artifact that already exists, as its files are."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from llmconv.convert.neuron import plan_as_it_is
from llmconv.convert.neuron_limits import degree_obstacle, longest
from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs, read_repairs
from llmconv.dtypes import TORCH_DTYPES
from llmconv.errors import ArtifactError, InputError
from llmconv.options import parse_dtype
from llmconv.pipeline.choices import checked, neuron_options
from llmconv.pipeline.verdict import conclude
from llmconv.policies.binding import Source, open_source
from llmconv.policies.spec import is_linear
from llmconv.release.manifest import MANIFEST, Manifest, read_manifest
from llmconv.release.seal import record
from llmconv.release.verify import digest_findings
from llmconv.report import Finding, Report
from llmconv.runtimes.deepspeed.files import NON_TP
from llmconv.runtimes.files import CONFIG
from llmconv.runtimes.neuron.files import NeuronFiles, read_settings
from llmconv.runtimes.neuron.recipe import recipe_for
from llmconv.source.config import read_json
from llmconv.validate.levels import real_runtime, require_level
from llmconv.validate.method import Method
from llmconv.validate.rounding import Rounding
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
    if not (folder / MANIFEST).exists():
        return _recheck_foreign(folder, model, revision, given, method, recording)

    manifest = read_manifest(folder)
    fields = manifest.options.model_dump()
    given = {name: parse_dtype(v) if name == "dtype" else v for name, v in given.items() if v is not None}
    for name, value in given.items():
        if name != "max_kl" and value != fields[name]:
            raise InputError(
                "bad-option",
                f"{folder} was built with {name} {fields[name]}, and not {value}. --tp, --amp, --n-positions and "
                "--batch-size are for folders with no manifest: leave them out, or convert again.",
            )
    source = open_source(model, revision) if model is not None else _recorded_source(manifest)
    findings = digest_findings(folder, manifest)
    try:
        subject = Subject.converted(source, folder, checked(**fields | given), read_repairs(folder))
    except ArtifactError as error:
        return _unloadable(folder, source, [*findings, _error(error.code, error.message)])
    report = _judged(subject, method, findings)
    if recording:
        report.findings.append(_recorded(folder, report, manifest))
    return report.model_copy(
        update={"artifact": str(folder.resolve()), "load_lines": subject.plan.load_lines(str(folder))}
    )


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
    """A failure is recorded too, unless it may only mean that the files or the source are not the right ones."""

    def strength(evidence: list) -> int:
        return max(map(STRENGTH.index, evidence), default=-1)

    if any(f.severity == "error" and f.check in ("digests", "structure") for f in report.findings):
        reason = "the files are not those of the manifest and the source"
    elif strength(report.evidence) < strength(manifest.evidence):
        reason = f"the manifest already holds stronger evidence ({', '.join(manifest.evidence)})"
    else:
        record(folder, report.model_copy(update={"source": manifest.source}), checked=manifest)
        return Finding(code="recorded", severity="info", message="This result is now recorded in the artifact.")
    return Finding(code="not-recorded", severity="info", message=f"The artifact was left as it is: {reason}.")


def _recheck_foreign(
    folder: Path, model: Any, revision: str | None, given: dict[str, Any], method: Method, recording: bool
) -> Report:
    """A folder for the Neuron library that llmconv did not write."""
    if (folder / NON_TP).exists() or not (folder / CONFIG).exists():
        raise InputError(
            "no-manifest",
            f"{folder} has no {MANIFEST}, and is no Neuron checkpoint. Check the path, or convert again.",
        )
    if model is None or recording:
        advice = "there is nothing to record in: leave out --record" if recording else "give its model with --source"
        raise InputError("no-manifest", f"{folder} has no {MANIFEST}, so {advice}.")
    source = open_source(model, revision)
    try:
        entry, spec = read_settings(folder)
        options = neuron_options(source, entry, **given)
        if reason := degree_obstacle(entry, spec, options.degree):
            raise ArtifactError("bad-degree", f"--tp {options.degree} will not do: {reason} Use another degree.")
        if options.max_length > (longest(entry, source.model.spec) or options.max_length):
            raise InputError("bad-option", f"--n-positions {options.max_length} is more than this model has here.")
        files = NeuronFiles(folder, options)
    except ArtifactError as error:
        return _unloadable(folder, source, [_error(error.code, error.message)])

    if read_json(folder / CONFIG)["model_type"] == source.model_type:
        rounding = _stored_rounding(files)

        def replan(other: Source) -> Plan:
            return plan_as_it_is(
                other.model.rounded(rounding.linear, rounding.other), source.model_type, entry, options
            )

        subject = Subject(source, folder, replan(source), rounding, replan, foreign=True)
    else:  # only llmconv's own rewrites can be replayed
        subject = replace(Subject.converted(source, folder, options, Repairs()), foreign=True)

    findings = []
    if estimate := recipe_for(entry, spec, options).arguments.get("context_length_estimate"):
        message = (
            "With the library's default arguments, a prompt longer than the sliding window sees one token too many. "
            f"The folder was checked with context_length_estimate={estimate}, which avoids that: load it so."
        )
        findings.append(Finding(code="window-needs-argument", severity="warning", message=message))
    report = _judged(subject, method, findings)
    return report.model_copy(
        update={"artifact": str(folder.resolve()), "load_lines": subject.plan.load_lines(str(folder))}
    )


def _stored_rounding(files: NeuronFiles) -> Rounding:
    """Tables and norms may be stored in any dtype, and for f32 the matrices too. Such a cast is the owner's choice."""
    stored: dict[bool, set[torch.dtype]] = {True: set(), False: set()}
    for key, tensor in files.index(None).items():
        if key in files.expected and files.expected[key].role != "head.weight":
            stored[is_linear(files.expected[key].role)].add(tensor.dtype)
    linear, other = (
        kinds.pop() if len(kinds) == 1 and kinds <= {*TORCH_DTYPES.values()} else None for kinds in stored.values()
    )
    amp = TORCH_DTYPES[files.options.dtype]
    return Rounding((linear or amp) if amp == torch.float32 else amp, other)


def _error(code: str, message: str) -> Finding:
    return Finding(code=code, severity="error", message=message, check="structure")


def _unloadable(folder: Path, source: Source, findings: list[Finding]) -> Report:
    return Report(verdict="fail", artifact=str(folder.resolve()), findings=findings, source=source.checkpoint.identity)
