"""Writes an artifact into the staging folder, validates it, applies any repairs, and compiles it."""

from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING, Any

from llmconv.convert.plan import Plan, find_unchanged_files
from llmconv.convert.repairs import Repairs
from llmconv.convert.writer import write
from llmconv.errors import MachineError
from llmconv.options import Options
from llmconv.pipeline.request import ConversionRequest
from llmconv.policies.binding import Source
from llmconv.release.manifest import FileDigest
from llmconv.release.staging import Staging
from llmconv.report import Report, Stage
from llmconv.source.page_cache import evict_while_writing
from llmconv.targets import get_target
from llmconv.targets.runtime import RealRuntime
from llmconv.validate.levels import get_real_runtime, require_level
from llmconv.validate.request import ArtifactUnderTest, CheckOptions
from llmconv.validate.validator import assemble_report, validate
from llmconv.verdict import rank_verdict

if TYPE_CHECKING:
    from llmconv.validate.emulated.reuse import EarlierWork


def require_machine(source: Source[Any], plan: Plan, check_options: CheckOptions) -> None:
    """Raises `MachineError` before any slow work if a requested check or the compiler cannot run."""
    options = plan.options
    require_level(check_options, plan)
    if options.compiled:
        reason = _get_compiler(options, check_options).compile_unsupported_reason(plan.runtime_class, options)
        if reason:
            raise MachineError("cannot-compile", f"--compile cannot run here. {reason}")
    if check_options.level != "none":
        get_target(options.target).require_packages(options)
        check_options.require_text(source.checkpoint.tokenizer_files)


def _get_compiler(options: Options, check_options: CheckOptions) -> RealRuntime:
    runtime = get_real_runtime(options, check_options.machine)
    assert runtime is not None  # only a target with a real runtime offers --compile
    return runtime


@dataclass(frozen=True)
class Attempt:
    """The result of validating the artifact with one set of repairs."""

    repairs: Repairs
    report: Report

    def score(self) -> tuple[int, float]:
        """Returns the verdict's rank and the mean KL. Lower is better."""
        kl = self.report.precision.mean_kl if self.report.precision else None
        return rank_verdict(self.report.verdict), (inf if kl is None else kl)


@dataclass
class Builder:
    """Fills the staging folder with the best artifact that the allowed repairs give."""

    source: Source[Any]
    plan: Plan
    request: ConversionRequest
    staging: Staging
    digests: dict[str, FileDigest] = field(default_factory=dict)  # of the weight files in staging

    @property
    def options(self) -> Options:
        return self.plan.options

    def __post_init__(self) -> None:
        self._plans = [(Repairs(), self.plan)]

    def build(self) -> tuple[Report, dict[str, FileDigest], Plan]:
        """Returns the report, the digests of the weight files, and the plan of the artifact now in staging."""
        checks, compiling = self.request.check_options, self.options.compiled
        with evict_while_writing(self.source.checkpoint, will_be_checked=checks.level != "none"):
            self._write(Repairs())
        report = assemble_report(self.source, self.plan, None)
        if checks.level != "none":
            # Compiling is slow, so the emulator checks the weights first.
            report = self._validate_and_repair(replace(checks, level="emulator") if compiling else checks)
        if compiling and report.verdict != "fail":
            log = self.staging.output.with_name(f"{self.staging.output.name}.llmconv-compiler.log")
            _get_compiler(self.options, checks).compile(self.staging.folder, self.options, log)
            if checks.level not in ("none", "emulator"):
                attempt, _ = self._validate(checks)
                report = attempt.report
        return report, self.digests, self.plan

    def _get_plan(self, repairs: Repairs) -> Plan:
        """Returns the plan for a set of repairs. Each plan is cached."""
        for known, plan in self._plans:
            if known == repairs:
                return plan
        plan = self.request.target.plan(self.source, self.options, repairs)
        self._plans.append((repairs, plan))
        return plan

    def _write(self, repairs: Repairs) -> set[Stage]:
        """Writes the files that these repairs may change, and returns the stages whose files did change."""
        before, digests = self.plan, self.digests
        self.repairs, self.plan = repairs, self._get_plan(repairs)
        kept = {path: digests[path] for path in find_unchanged_files(before, self.plan) if path in digests}
        for path in [path for path in self.staging.folder.rglob("*") if path.is_file()]:
            if path.relative_to(self.staging.folder).as_posix() not in kept:
                path.unlink()
        rest = replace(self.plan, weights=[file for file in self.plan.weights if file.path not in kept])
        will_be_read = self.request.check_options.level != "none"
        self.digests = kept | write(rest, self.source.checkpoint, self.staging.folder, will_be_read)
        changed = [file for file in rest.weights if self.digests[file.path] != digests.get(file.path)]
        return {output.place.stage for file in changed for output in file.outputs}

    def _validate(
        self, check_options: CheckOptions, earlier: "EarlierWork | None" = None
    ) -> tuple[Attempt, Repairs | None]:
        """Validates the staged artifact, and returns the result and the repairs to try next."""
        # This imports transformers' models, which takes seconds. `--check none` never gets here.
        from llmconv.validate.emulated.repairs import choose_next_repairs

        tested = ArtifactUnderTest(self.source, self.staging.folder, self.plan, self.repairs)
        report, measures = validate(tested, check_options, earlier)
        pending_repairs = choose_next_repairs(tested, report, measures, self.repairs) if self.request.repair else None
        return Attempt(self.repairs, report), pending_repairs

    def _validate_and_repair(self, check_options: CheckOptions) -> Report:
        """Tries each suggested repair, and returns the report of the best attempt.

        A repair is kept if it improves the verdict, or at least halves the mean KL.
        """
        from llmconv.validate.emulated.reuse import MAX_CACHED_BYTES, EarlierWork

        earlier = EarlierWork(room=MAX_CACHED_BYTES if self.request.repair else 0)
        best, pending_repairs = self._validate(check_options, earlier)
        digests = self.digests
        while pending_repairs:
            spec = self.plan.spec
            changed_stages = self._write(pending_repairs)
            earlier.only_head_changed = changed_stages == {"head"} and self.plan.spec == spec
            attempt, pending_repairs = self._validate(check_options, earlier)
            (rank, kl), (best_rank, best_kl) = attempt.score(), best.score()
            if (rank, 2 * kl) < (best_rank, best_kl):
                best, digests = attempt, self.digests
        # Staging contains the last attempt. The best attempt is written again, and must match what was validated.
        if best.repairs != self.repairs and best.report.verdict != "fail":
            self._write(best.repairs)
            if self.digests != digests:
                raise MachineError(
                    "not-reproducible",
                    f"Writing the same weights to {self.staging.folder} twice gave different files. They "
                    "should be identical. Check the disk and the memory for errors, then convert again.",
                )
        return best.report
