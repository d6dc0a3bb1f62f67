"""The rules for files that travel with the weights, and which of them are licences."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from llmconv.errors import InputError
from llmconv.report import Finding
from llmconv.source.files import reading, refuse_placeholder

MAX_ASSET_BYTES = 256 * 2**20
_LEGAL = re.compile(
    r"([\w-]+[_-])?(licen[cs]es?|notices?|copying|use_policy)([_-][\w-]+(\.\d+)?)?(\.(txt|md|rst|pdf))?",
    re.ASCII | re.IGNORECASE,
)
_DIGEST = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


def is_licence(name: str) -> bool:
    """Whether a file of this name holds a licence, a notice or a use policy."""
    return bool(_LEGAL.fullmatch(name))


def collect_assets(folder: Path, names: Iterable[str]) -> tuple[dict[str, Path], list[Finding]]:
    """The files that may be copied, by name, and a warning for each link that may not."""
    assets, findings = {}, []
    for name in sorted(names):
        path = folder / name
        if os.path.isdir(path):
            continue
        with reading(path) as file:
            if not is_own(path, folder):
                message = (
                    f"{name} is a link to an unrelated file outside the model's folder, so it was not copied. "
                    "To include it, replace the link with the file."
                )
                findings.append(Finding(code="asset-skipped", severity="warning", message=message))
                continue
            if not is_licence(name) and not name.endswith(".jinja"):
                refuse_placeholder(path, file)
        if path.stat().st_size > MAX_ASSET_BYTES:
            raise InputError(
                "past-limit", f"{path} is past the limit of {MAX_ASSET_BYTES >> 20} MiB. Move it out of the folder."
            )
        assets[name] = path
    return assets, findings


def same_bytes(first: Path | None, second: Path | None) -> bool:
    """Whether both files exist, and one is a copy of the other."""
    if not (first and second and first.is_file() and second.is_file()):
        return False
    return first.stat().st_size == second.stat().st_size and first.read_bytes() == second.read_bytes()


def is_own(path: Path, folder: Path) -> bool:
    """Assets get published, so a link called LICENSE must not bring along a private file."""
    target = path.resolve()
    if target.name == path.name:
        return True
    if target.is_relative_to(folder.resolve()):
        return not any(part.startswith(".") for part in target.relative_to(folder.resolve()).parts)
    return "blobs" in target.parts and bool(_DIGEST.fullmatch(target.name))
