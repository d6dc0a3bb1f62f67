"""Decides whether the artifact at the output is already the one that was asked for."""

from pathlib import Path

from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs, read_repairs
from llmconv.convert.writer import side_files
from llmconv.errors import ArtifactError
from llmconv.pipeline.request import Request
from llmconv.policies.binding import Source
from llmconv.release.manifest import COMPILED, README, REPORT, Manifest
from llmconv.release.verify import digest_findings
from llmconv.targets.planning import open_emulator
from llmconv.validate.artifact import ArtifactUnderTest
from llmconv.validate.options import CheckOptions
from llmconv.validate.structure import check_tensors
from llmconv.version import __version__


def is_up_to_date(folder: Path, manifest: Manifest, source: Source, plan: Plan, request: Request) -> bool:
    """Whether the artifact is intact, was made in the same way from this source, and was checked as far as asked."""
    made = (manifest.options, manifest.source.config_sha256, manifest.tools.get("llmconv"))
    if made != (plan.options, source.checkpoint.identity.config_sha256, __version__):
        return False
    if not _checked_enough(manifest, request.check_options) or digest_findings(folder, manifest):
        return False
    try:
        repairs = read_repairs(folder) if request.repair else Repairs()
        return _holds_the_plan(ArtifactUnderTest.converted(source, folder, plan.options, repairs), manifest)
    except ArtifactError:
        return False


def _checked_enough(manifest: Manifest, asked: CheckOptions) -> bool:
    wanted = {"none": None, "auto": "emulator"}.get(asked.level, asked.level)
    covered = wanted in (None, *manifest.evidence) and not asked.prompts and manifest.thorough >= asked.thorough
    return covered and manifest.verdict != "fail"


def _holds_the_plan(tested: ArtifactUnderTest, manifest: Manifest) -> bool:
    """Compares every file and tensor, since sizes and dates prove nothing about a source."""
    sides = side_files(tested.plan, tested.source.checkpoint)
    expected = {*sides, *(file.path for file in tested.plan.weights), README, REPORT}
    if expected != {name for name in manifest.files if not name.startswith(f"{COMPILED}/")}:
        return False
    for path, content in sides.items():
        if (tested.folder / path).read_bytes() != (content.read_bytes() if isinstance(content, Path) else content):
            return False
    return not check_tensors(tested, open_emulator(tested.folder, tested.plan.options).files)[0]
