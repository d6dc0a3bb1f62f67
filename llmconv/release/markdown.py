"""A report as Markdown: the artifact's README, and the summary of a CI job."""

import re
from collections.abc import Iterable

from llmconv.release import wording
from llmconv.release.manifest import MANIFEST, REPORT
from llmconv.report import Report

# What opens markup anywhere, then at the start of a line, then what GitHub would turn into a link or a mention.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )|:(?=//)|(?<=www)\.|@")


def readme(report: Report) -> str:
    return _join(
        f"# {_text(wording.title(report))}",
        *_verdict(report),
        *(["## Load it", _code(report.load_lines)] if report.load_lines else []),
        *_details(report),
        "## Check it",
        f"`llmconv verify .` compares every file with its digest in `{MANIFEST}`. `{REPORT}` has the measurements.",
    )


def summary(report: Report) -> str:
    return _join(
        f"# {_text(wording.title(report))}",
        *_verdict(report),
        *([f"Artifact: {_text(report.artifact)}"] if report.artifact else []),
        *_details(report),
    )


def _verdict(report: Report) -> list[str]:
    facts = [f"Evidence, {level}: {wording.LEVELS[level]}" for level in report.evidence]
    for run in report.runs:
        facts.append(f"The {run.level} run: " + ", ".join(f"{key} {value}" for key, value in run.details.items()))
    if report.first_fault:
        facts.append(f"First fault: {report.first_fault}")
    if precision := report.precision:
        top1 = "" if precision.top1 is None else f", top-1 agreement {precision.top1:.1%}"
        facts.append(f"Precision: mean KL {wording.figure(precision.mean_kl)}{top1}, over {precision.tokens} tokens")
    if source := report.source:
        revision = f" at {source.revision}" if source.revision else ""
        facts.append(f"Source: {wording.model_name(source)}{revision} ({source.model_type})")
    if report.options:
        facts.append(f"Options: {wording.flags(report.options)}")
    if report.runtime_class:
        facts.append(f"Runtime class: {report.runtime_class}")
    hardware = wording.hardware(report) if report.evidence else ""
    return [f"**Verdict: {report.verdict}.** {wording.VERDICTS[report.verdict]} {hardware}".rstrip(), _bullets(facts)]


def _details(report: Report) -> list[str]:
    sections = {
        "Findings": [f"{finding.severity} ({finding.code}): {finding.message}" for finding in report.findings],
        "Limits": report.limits,
        "Rewrites": [f"{rewrite.name}: {rewrite.description}" for rewrite in report.rewrites],
        "Not checked": report.not_checked,
    }
    return [f"## {heading}\n\n{_bullets(lines)}" for heading, lines in sections.items() if lines]


def _text(text: str) -> str:
    """One line in which nothing is markup, since names and messages quote the checkpoint."""
    return _MARKUP.sub(r"\\\g<0>", wording.printable(" ".join(text.split())))


def _code(code: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("``+", code)), default=2))
    return f"{fence}python\n{wording.printable(code.rstrip())}\n{fence}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _join(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"
