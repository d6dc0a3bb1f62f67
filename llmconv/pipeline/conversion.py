"""Plans, writes, validates and repairs an artifact in staging, and publishes it only after the verdict."""

from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from llmconv import progress
from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs, read_repairs
from llmconv.convert.targets import make_plan
from llmconv.convert.writer import side_files, write
from llmconv.dtypes import long_name
from llmconv.errors import ArtifactError, MachineError
from llmconv.options import Options
from llmconv.pipeline.verdict import conclude, under_strict
from llmconv.policies.binding import Source
from llmconv.release.manifest import README, REPORT, FileDigest, Manifest
from llmconv.release.seal import seal
from llmconv.release.staging import Staging
from llmconv.release.verify import digest_findings
from llmconv.report import Report
from llmconv.runtimes.neuron.classes import CLASSES
from llmconv.runtimes.neuron.library import NeuronLibrary
from llmconv.runtimes.neuron.recipe import COMPILED
from llmconv.validate.levels import real_runtime, require_level
from llmconv.validate.method import Method
from llmconv.version import __version__

SPARE_BYTES = 2**20  # for the manifest, the reports and each file's header


@dataclass(frozen=True)
class Request:
    output: Path | None
    method: Method
    repair: bool
    strict: bool
    dry_run: bool
    force: bool


@dataclass(frozen=True)
class Attempt:
    repairs: Repairs
    report: Report

    def standing(self) -> tuple[int, float]:
        """Lower is better."""
        kl = self.report.precision.mean_kl if self.report.precision else None
        return ("pass", "warn", "fail").index(self.report.verdict), inf if kl is None else kl


def convert(source: Source, options: Options, request: Request) -> Report:
    plan = make_plan(source, options, Repairs())
    degree_flag = "tp" if options.target == "neuron" else "mp"
    output = request.output or Path(
        f"{source.checkpoint.name}-{options.target}-{degree_flag}{options.degree}-{options.dtype}"
    )
    if request.dry_run:
        return _described(source, plan, output)

    with Staging(output, source.checkpoint.folder, request.force) as staging:
        if (
            staging.existing
            and not request.force
            and _up_to_date(staging.output, staging.existing, source, plan, request)
        ):
            report = under_strict(staging.existing.report(str(staging.output)), request.strict)
            if report.verdict == "fail":
                raise ArtifactError("validation-failed", f"{output} is up to date, but has warnings.", report)
            return report.model_copy(update={"up_to_date": True, "load_lines": plan.load_lines(str(output))})
        staging.require_replaceable()
        _require_machine(source, plan, request.method)
        assets = sum(asset.stat().st_size for asset in source.checkpoint.assets)
        staging.require_space(plan.size + assets + SPARE_BYTES)

        report, digests, plan = _Builder(source, options, request, staging).build()
        source.checkpoint.check_unchanged()
        report = under_strict(report, request.strict)
        if report.verdict == "fail":
            report.report_file = str(staging.leave_report(report))
            raise ArtifactError("validation-failed", f"Nothing was published. {report.findings[0].message}", report)
        with progress.step("Publishing"):
            seal(staging.folder, report, digests)
            staging.publish()
    published = {"artifact": str(staging.output), "report_file": str(staging.output / REPORT)}
    return report.model_copy(update=published | {"load_lines": plan.load_lines(str(output))})


@dataclass
class _Builder:
    source: Source
    options: Options
    request: Request
    staging: Staging

    def build(self) -> tuple[Report, dict[str, FileDigest], Plan]:
        method, compiling = self.request.method, self.options.compile
        self._write(Repairs())
        report = conclude(None, self.source, self.plan)
        if method.level != "none":
            # Compiling is slow, so the emulator has its say first.
            report = self._validated_and_repaired(replace(method, level="emulator") if compiling else method)
        if compiling and report.verdict != "fail":
            log = self.staging.output.with_name(f"{self.staging.output.name}.llmconv-compiler.log")
            NeuronLibrary(method.neuron_python).compile(self.staging.folder, self.options, log)
            if method.level not in ("none", "emulator"):
                report = self._validated(method)[0].report
        return report, self.digests, self.plan

    def _write(self, repairs: Repairs) -> None:
        self.staging.clear()
        self.repairs, self.plan = repairs, make_plan(self.source, self.options, repairs)
        self.digests = write(self.plan, self.source.checkpoint, self.staging.folder)

    def _validated(self, method: Method) -> tuple[Attempt, Repairs | None]:
        """The result, and the repairs to try next."""
        # Only here are transformers' models imported, which takes seconds that `--check none` need not spend.
        from llmconv.validate.calibration import next_repairs
        from llmconv.validate.subject import Subject
        from llmconv.validate.validator import validate

        subject = Subject.converted(self.source, self.staging.folder, self.options, self.repairs)
        checks, measures = validate(subject, method)
        report = conclude(checks, self.source, self.plan)
        further = next_repairs(subject, report, measures, self.repairs) if self.request.repair else None
        return Attempt(self.repairs, report), further

    def _validated_and_repaired(self, method: Method) -> Report:
        """Repairs are kept if they improve the verdict, or at least halve the KL."""
        best, further = self._validated(method)
        digests = self.digests
        while further:
            self._write(further)
            attempt, further = self._validated(method)
            (rank, kl), (best_rank, best_kl) = attempt.standing(), best.standing()
            if (rank, 2 * kl) < (best_rank, best_kl):
                best, digests = attempt, self.digests
        if best.repairs != self.repairs and best.report.verdict != "fail":
            self._write(best.repairs)
            if self.digests != digests:
                raise MachineError(
                    "not-reproducible", "Writing the same weights twice gave different files. Check the disk."
                )
        return best.report


def _require_machine(source: Source, plan: Plan, method: Method) -> None:
    """Before any long work."""
    options = plan.options
    if method.level in ("graph", "device"):
        require_level(method.level, real_runtime(options, method.neuron_python), plan.spec, options)
    if options.compile:
        entry = next(entry for entry in CLASSES.values() if entry.name == plan.runtime_class)
        if obstacle := NeuronLibrary(method.neuron_python).compile_obstacle(entry, options):
            raise MachineError("cannot-compile", f"--compile cannot run here. {obstacle}")
    if method.level != "none":
        method.require_tokenizer(source.checkpoint.tokenizer())


def _described(source: Source, plan: Plan, output: Path) -> Report:
    files: dict[str, list[str]] = {
        file.path: [f"{o.name.key} {list(o.value.shape)} {long_name(o.dtype)}" for o in file.outputs]
        for file in plan.weights
    }
    files |= {path: [] for path in side_files(plan, source.checkpoint)}
    update = {"plan": files, "load_lines": plan.load_lines(str(output))}
    return conclude(None, source, plan).model_copy(update=update)


def _up_to_date(folder: Path, manifest: Manifest, source: Source, plan: Plan, request: Request) -> bool:
    """Sizes and dates prove nothing about a source, so its tensors are compared with the artifact's."""
    from llmconv.runtimes.emulation import open_emulator
    from llmconv.validate.structure import check_tensors
    from llmconv.validate.subject import Subject

    method = request.method
    wanted = {"none": None, "auto": "emulator"}.get(method.level, method.level)
    enough = wanted in (None, *manifest.evidence) and not method.prompts and manifest.verdict != "fail"
    if method.thorough and any("--thorough" in gap for gap in manifest.not_checked):
        return False
    made = (manifest.options, manifest.source.config_sha256, manifest.tools.get("llmconv"))
    if (
        made != (plan.options, source.checkpoint.identity.config_sha256, __version__)
        or not enough
        or digest_findings(folder, manifest)
    ):
        return False
    try:
        repairs = read_repairs(folder) if request.repair else Repairs()
        subject = Subject.converted(source, folder, plan.options, repairs)
        sides = side_files(subject.plan, source.checkpoint)
        expected = {*sides, *(file.path for file in subject.plan.weights), README, REPORT}
        if expected != {name for name in manifest.files if not name.startswith(f"{COMPILED}/")}:
            return False
        for path, content in sides.items():
            if (folder / path).read_bytes() != (content.read_bytes() if isinstance(content, Path) else content):
                return False
        return not check_tensors(subject, open_emulator(folder, plan.options).files)[0]
    except ArtifactError:
        return False
