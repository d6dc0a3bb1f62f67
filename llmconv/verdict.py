"""The thresholds of every check, the rule that turns findings into a verdict, and the ranking of evidence."""

import re
from collections.abc import Iterable, Set
from math import inf

from llmconv.errors import InputError
from llmconv.options import DEFAULT_MAX_KL, Evidence, Options
from llmconv.report import (
    Finding,
    Report,
    ServerComparison,
    ServerRun,
    Severity,
    Verdict,
)

# Raise this when a change to the checks could change an artifact's verdict. A re-run then validates it again.
CHECKS_VERSION = 3

STRICT_CODE = "strict"  # the code of the error that --strict adds
QUANTIZED_FOLDER_CODE = "folder-quantized"  # the code of the note on a folder that another tool quantized

Allow = str | Iterable[str] | None  # the `allow` argument: one warning code, or several

_EVIDENCE_STRENGTH: dict[Evidence, int] = {"server": 0, "emulator": 1, "transformers": 1, "graph": 2, "device": 3}
_VERDICTS_BEST_FIRST: tuple[Verdict, ...] = ("pass", "warn", "unchecked", "fail")
_SEVERITIES = ("error", "warning", "info")

# The fp32 parity check: a token's relative error may reach NOISE_MULTIPLE times the rounding noise of its stage,
# or LEAST_THRESHOLD if that is larger.
NOISE_MULTIPLE = 20.0
LEAST_THRESHOLD = 3e-5
BLUNT_THRESHOLD = 0.05  # a threshold above this catches few bugs, and the report says so
MAX_APPROXIMATION_KL = 5e-4  # the KL allowed for a runtime's other form of GELU, or its fixed norm epsilon

# The half-step check: a quantized weight's distance from the source, in steps. The excess is for fp32 rounding.
MAX_STEPS = 0.501

# The checks at the artifact's dtype. The mean KL at which an artifact fails is set by --max-kl.
HALF_RATIO_LIMIT = 3.0  # a layer's fp16/bf16 error, divided by the error of the source's layer at the same dtype
MIN_HEADROOM = 4.0  # the largest fp16 value, divided by a layer's largest value
WARN_KL = 5e-3
QUANTIZED_WARN_KL = 3e-2
# With an adapter, the largest `mean_kl / base_kl` that gives no warning. KL grows with the square of an error, so at
# this ratio the rounding error is half as large as the change that the fine-tune made.
MOST_LOST = 0.25

# The runtime agreement check compares a real runtime with its emulator. Its limits are multiples of the noise, which
# is the emulator's distance from the source.
RANGE_MULTIPLE = 4.0  # two independent roundings of one computation lie about 1.4 times the noise apart
TOKEN_MULTIPLE = 10.0  # times the noise of the noisiest token at any position
LEAST_NOISE = 2e-5  # the noise in fp32

# The server check. Its error ratio is a server's error divided by the source's error in 16 bits, on the same tokens.
SERVER_RATIO_LIMIT = 3.0
SERVER_RATIO_WARNING = 2.0  # for all requests together
# One token's error may reach these multiples of the largest error that the source has in 16 bits.
SERVER_TOKEN_KL_MULTIPLE = 30.0
SERVER_TOKEN_REGRET_MULTIPLE = 3.0


def parity_passes(error: float | None, threshold: float | None) -> bool:
    """Returns whether a stage passes the fp32 parity check. None means a value that is not finite."""
    return error is not None and threshold is not None and error <= threshold < inf


def half_error_passes(ratio: float) -> bool:
    """Returns whether a layer's fp16/bf16 error, divided by the source layer's error, is within the limit."""
    return ratio <= HALF_RATIO_LIMIT


def headroom_severity(headroom: float) -> Severity | None:
    """Returns `error` if a layer overflows fp16, `warning` if it comes close, and otherwise None."""
    if headroom < 1:
        return "error"
    return "warning" if headroom < MIN_HEADROOM else None


def kl_limits(options: Options | None, is_quantized: bool = False) -> dict[Severity, float]:
    """Returns the mean KL above which an artifact fails and, if it is lower, the mean KL above which it warns."""
    max_kl = options.max_kl if options else DEFAULT_MAX_KL
    warn_kl = QUANTIZED_WARN_KL if is_quantized or (options and options.quantize) else WARN_KL
    return {"error": max_kl, "warning": warn_kl} if max_kl > warn_kl else {"error": max_kl}


def report_kl_limits(report: Report) -> dict[Severity, float]:
    """Returns the limits that a report's mean KL was judged by."""
    return kl_limits(report.options, any(finding.code == QUANTIZED_FOLDER_CODE for finding in report.findings))


def server_comparison_passes(comparison: ServerComparison, max_kl: float | None) -> bool:
    """Returns whether a group of requests passes. Where there are logprobs, `max_kl` replaces the relative limits."""
    if max_kl is not None and comparison.mean_kl is not None:
        return comparison.mean_kl <= max_kl
    return comparison.error_ratio <= SERVER_RATIO_LIMIT and comparison.worst_token <= 1


def attach_server_run(report: Report, run: ServerRun) -> Report:
    """Returns the report with this server check in place of any earlier one. The verdict and findings are unchanged."""
    earlier_gaps = report.server.not_checked if report.server else []
    evidence: list[Evidence] = [each for each in report.evidence if each != "server"]
    if run.comparisons:
        evidence.append("server")
    not_checked = [gap for gap in report.not_checked if gap not in earlier_gaps] + run.not_checked
    return report.model_copy(update={"server": run, "evidence": evidence, "not_checked": not_checked})


def rank_evidence(evidence: Iterable[Evidence]) -> int:
    """Returns the rank of the strongest evidence level. Higher is stronger, and no level is 0."""
    return max((_EVIDENCE_STRENGTH[level] for level in evidence), default=0)


def rank_verdict(verdict: Verdict) -> int:
    """Returns the rank of a verdict other than `error`. Lower is better."""
    return _VERDICTS_BEST_FIRST.index(verdict)


def parse_allowed_codes(allow: Allow) -> frozenset[str]:
    """Returns the warning codes that --allow names. Raises `InputError` for a value that cannot be a code."""
    if allow is None:
        return frozenset()
    codes = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    for code in codes:
        if not isinstance(code, str) or not re.fullmatch(r"[\w-]+", code):
            raise InputError(
                "bad-option",
                f"--allow {code!r:.80} is not a warning code. Give one code, such as precision-low, "
                "and repeat --allow for each further code.",
            )
    return frozenset(codes)


def warning_codes(findings: Iterable[Finding]) -> set[str]:
    """Returns the codes of the findings that are warnings."""
    return {finding.code for finding in findings if finding.severity == "warning"}


def has_strict_failure(findings: Iterable[Finding]) -> bool:
    """Returns whether --strict turned the warnings among these findings into a failure."""
    return any(finding.code == STRICT_CODE for finding in findings)


def _make_strict_finding(codes: Set[str], unused: Set[str]) -> Finding:
    """Returns the error for the warning `codes` that --allow did not name. `unused` codes may be misspellings."""
    if codes:
        flags = " ".join(f"--allow {code}" for code in sorted(codes))
        message = (
            f"--strict fails on warnings that were not allowed: {', '.join(sorted(codes))}. "
            f"Fix their causes, or accept them with {flags}."
        )
        if unused:
            message += f" No warning here has the allowed code {' or '.join(sorted(unused))}."
    else:
        message = (
            "--strict fails on the recorded verdict, warn. The manifest lists no warning that --allow could accept. "
            "Convert the model again, or leave out --strict."
        )
    return Finding(code=STRICT_CODE, severity="error", message=message)


def apply_verdict(
    report: Report, findings: Iterable[Finding] = (), *, strict: bool = False, allow: Set[str] = frozenset()
) -> Report:
    """Returns the report with `findings` added first, and with its verdict and `first_fault` updated.

    A report that has no verdict yet says `error`. An existing verdict is never improved. With `strict`, a warning is a
    failure unless its code is in `allow`. An error always fails.
    """
    ordered = sorted([*findings, *report.findings], key=lambda finding: _SEVERITIES.index(finding.severity))
    severities = {finding.severity for finding in ordered}
    verdict: Verdict = "warn" if "warning" in severities else "pass"
    warnings = warning_codes(ordered)
    not_allowed = warnings.difference(allow)
    warns_without_a_code = report.verdict == "warn" and not warnings
    if "error" in severities:
        verdict = "fail"
    elif strict and (not_allowed or warns_without_a_code):
        verdict, ordered = "fail", [_make_strict_finding(not_allowed, allow - warnings), *ordered]
    elif not report.evidence:
        verdict = "unchecked"
    if report.verdict != "error":
        verdict = max(verdict, report.verdict, key=rank_verdict)
    places = [finding.place for finding in ordered if finding.severity == "error" and finding.place]
    first_fault = min(places, key=lambda place: place.order(), default=None)
    return report.model_copy(update={"verdict": verdict, "findings": ordered, "first_fault": first_fault})


def make_failed_report(findings: Iterable[Finding]) -> Report:
    """Returns a failing report for errors that were found before any check could run."""
    return apply_verdict(Report(verdict="error"), findings)
