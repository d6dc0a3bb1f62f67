"""Compare an artifact's files with its manifest. No model is run."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmconv import progress
from llmconv.errors import InputError
from llmconv.release.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    FileDigest,
    Manifest,
    digest_file,
    is_bookkeeping,
    list_files,
    parse_manifest,
    read_manifest,
)
from llmconv.release.stores import THREADS, Store, connect, local_folder
from llmconv.report import Finding, Report
from llmconv.verdict import failed, judged

_MAX_NAMED = 20


def verify(location: str) -> Report:
    """The recorded verdict, or `fail` if the files are not the ones that it was given for."""
    try:
        if folder := local_folder(location):
            if not folder.is_dir():
                raise InputError("no-artifact", f"{location} is not a folder. Check the path.")
            manifest = read_manifest(folder)
            return judged(manifest.report(location), digest_findings(folder, manifest))
        with connect(location) as store:
            if not store.sizes:
                raise InputError("no-artifact", f"Nothing is at {location}. Check the address and the credentials.")
            manifest = remote_manifest(store, location)
            return judged(manifest.report(location), compare(manifest, store.sizes, store.digest))
    except InputError as error:
        if error.code not in ("no-manifest", "bad-manifest"):
            raise
        return failed([_finding(error.code, error.message)])


def remote_manifest(store: Store, url: str) -> Manifest:
    if MANIFEST not in store.sizes:
        raise InputError(
            "no-manifest", f"{url} has no {MANIFEST}: it is an unfinished upload, or no artifact. Publish it again."
        )
    with store.open(MANIFEST) as stream:
        return parse_manifest(stream.read(MAX_MANIFEST_BYTES + 1), f"{url.rstrip('/')}/{MANIFEST}")


def digest_findings(folder: Path, manifest: Manifest) -> list[Finding]:
    """A finding for each file of the folder that is changed, missing or not in the manifest."""
    return compare(manifest, list_files(folder), lambda name: digest_file(folder / name))


def compare(manifest: Manifest, sizes: Mapping[str, int | None], digest: Callable[[str], FileDigest]) -> list[Finding]:
    """The same findings for any place, from its files' sizes and a function that digests one."""
    files = manifest.files
    alike = [name for name in files if sizes.get(name) == files[name].size]
    changed = files.keys() & sizes.keys()
    with (
        progress.step("Checking digests", sum(files[name].size for name in alike)) as advance,
        ThreadPoolExecutor(THREADS) as pool,
    ):
        for name, found in zip(alike, pool.map(digest, alike), strict=True):
            advance(files[name].size)
            if found == files[name]:
                changed.remove(name)
    extra = {name for name in sizes.keys() - files.keys() - {MANIFEST} if not is_bookkeeping(name)}
    restore = "Copy the artifact again, or convert again with --force."
    return [
        *_each("file-changed", changed, f"differs from its digest. {restore}"),
        *_each("file-missing", files.keys() - sizes.keys(), f"is missing. {restore}"),
        *_each("file-extra", extra, "is not in the manifest, and a loader might read it. Move it out of the artifact."),
    ]


def _each(code: str, names: set[str], complaint: str) -> list[Finding]:
    findings = [_finding(code, f"{name!r} {complaint}") for name in sorted(names)[:_MAX_NAMED]]
    if len(names) > _MAX_NAMED:
        findings.append(_finding(code, f"The same goes for {len(names) - _MAX_NAMED:,} more."))
    return findings


def _finding(code: str, message: str) -> Finding:
    return Finding(code=code, severity="error", message=message, check="digests")
