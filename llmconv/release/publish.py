"""Copy an artifact to where it is served from, if its verdict and evidence allow."""

import shutil
from pathlib import Path

from llmconv import progress
from llmconv.errors import ArtifactError, InputError
from llmconv.options import Level
from llmconv.release.manifest import MANIFEST, REPORT, Manifest, is_bookkeeping, parse_manifest, read_manifest
from llmconv.release.staging import Staging
from llmconv.release.stores import Upload, connect, local_folder
from llmconv.release.verify import compare, digest_findings, remote_manifest
from llmconv.report import Finding, Report
from llmconv.verdict import judged, strength


def publish(
    artifact: Path, destination: str, *, require: Level | None = None, public: bool = False, force: bool = False
) -> Report:
    """Copies an artifact, and returns its recorded report with `artifact` set to the destination."""
    if public and not destination.startswith("hf://"):
        raise InputError("bad-option", f"--public applies to hf:// only. Set who may read {destination} in its store.")
    upload = _admit(artifact, require)
    if folder := local_folder(destination):
        written = _to_folder(upload, folder, force)
    else:
        written = _to_store(upload, destination, public, force)
    return upload.manifest.report(destination).model_copy(update={"up_to_date": not written})


def _admit(artifact: Path, require: Level | None) -> Upload:
    """Refuse an artifact that may not be published."""
    read_manifest(artifact)
    manifest_bytes = (artifact / MANIFEST).read_bytes()  # what is judged here is what is uploaded
    manifest = parse_manifest(manifest_bytes, str(artifact / MANIFEST))
    needed = require or ("device" if manifest.options.compiled else "emulator")
    if manifest.verdict == "fail":
        raise _refusal(manifest, "failed", f"{artifact} failed its checks. Its {REPORT} says why.")
    if manifest.verdict == "unchecked" or strength(manifest.evidence) < strength([needed]):
        level = next((each for each in manifest.options.levels if strength([each]) >= strength([needed])), needed)
        advice = f"Run `llmconv validate --check {level} --record` on it first."
        if manifest.verdict == "unchecked":
            raise _refusal(manifest, "unchecked", f"{artifact} was never compared with its source. {advice}")
        reason = f"--require {require} asks for" if require else "its compiled graphs need"
        raise _refusal(manifest, "weak-evidence", f"{artifact} lacks the {needed} evidence that {reason}. {advice}")
    stamps = {name: _stamp(artifact / name) for name in manifest.files}
    if findings := digest_findings(artifact, manifest):
        message = f"{artifact} has changed since its verdict: {findings[0].message}"
        raise _refusal(manifest, "artifact-changed", message, findings)

    def confirm() -> None:
        for name, stamp in stamps.items():
            if _stamp(artifact / name) != stamp:
                message = f"{name!r} in {artifact} changed during the upload. Verify the artifact, then publish again."
                raise _refusal(manifest, "artifact-changed", message)

    return Upload(artifact, manifest, manifest_bytes, confirm)


def _to_folder(upload: Upload, destination: Path, force: bool) -> bool:
    folders = upload.folder.resolve(), destination.resolve()
    if folders[0].is_relative_to(folders[1]) or folders[1].is_relative_to(folders[0]):
        raise InputError("bad-location", f"{destination} overlaps the artifact {upload.folder}. Name another folder.")
    files = upload.manifest.files
    with Staging(destination, upload.folder, force) as staging:
        if staging.existing == upload.manifest and not digest_findings(staging.output, upload.manifest):
            return False
        staging.require_replaceable()
        total = sum(file.size for file in files.values())
        staging.require_space(total)
        with progress.step("Copying", total) as advance:
            for name, file in files.items():
                (staging.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(upload.folder / name, staging.folder / name)
                advance(file.size)
        upload.confirm()
        (staging.folder / MANIFEST).write_bytes(upload.manifest_bytes)
        staging.publish()
    return True


def _to_store(upload: Upload, url: str, public: bool, force: bool) -> bool:
    with connect(url, public) as store:
        names = {name for name in store.sizes if not is_bookkeeping(name)}
        existing = remote_manifest(store, url) if MANIFEST in names else None
        if existing:
            replaceable = {MANIFEST, *existing.files, *upload.manifest.files}
        else:
            replaceable = set(upload.manifest.files) if REPORT in names else set()  # an unfinished upload
        if foreign := sorted(names - replaceable):
            more = f" and {len(foreign) - 1:,} more" if foreign[1:] else ""
            raise InputError(
                "output-not-artifact",
                f"{url} holds {foreign[0]!r}{more}, which no manifest there lists. Such files are never replaced, "
                "even with --force. Choose an empty destination, or remove them yourself.",
            )
        if existing == upload.manifest and not compare(upload.manifest, store.sizes, store.digest):
            return False
        if existing and not force:
            what = "a damaged copy of this artifact" if existing == upload.manifest else "another artifact"
            raise InputError("output-exists", f"{url} holds {what}. Pass --force to replace it, or publish elsewhere.")
        store.upload(upload, stale=names - {MANIFEST, *upload.manifest.files})
    return True


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Moves with any write, even one that is undone or that sets the modification time back."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _refusal(manifest: Manifest, code: str, message: str, findings: list[Finding] | None = None) -> ArtifactError:
    report = judged(manifest.report(""), findings or [Finding(code=code, severity="error", message=message)])
    return ArtifactError(code, message, report.model_copy(update={"artifact": None}))
