"""The files that travel with the weights: tokenizer, chat templates, generation settings and licences."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from llmconv.errors import InputError
from llmconv.report import Finding
from llmconv.source.files import reading, refuse_placeholder

MAX_ASSET_BYTES = 256 * 2**20
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_NAMES = {
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
}
_TEMPLATE = re.compile(r"additional_chat_templates/[\w-]+\.jinja", re.ASCII)
_LEGAL = re.compile(
    r"([\w-]+[_-])?(licen[cs]es?|notices?|copying|use_policy)([_-][\w-]+(\.\d+)?)?(\.(txt|md|rst|pdf))?",
    re.ASCII | re.IGNORECASE,
)
_DIGEST = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


def asset_names(names: Iterable[str]) -> list[str]:
    """Those of a source's file names that travel with the weights."""
    return sorted(name for name in names if name in _NAMES or _TEMPLATE.fullmatch(name) or _LEGAL.fullmatch(name))


def collect_assets(folder: Path, names: Iterable[str]) -> tuple[list[Path], list[Finding]]:
    """The files that may be copied, and a warning for each link that may not."""
    assets, findings = [], []
    for name in names:
        path = folder / name
        if os.path.isdir(path):
            continue
        with reading(path) as file:
            if not _is_own(path, folder):
                message = (
                    f"{name} is a link to an unrelated file outside the model's folder, so it was not copied. "
                    "To include it, replace the link with the file."
                )
                findings.append(Finding(code="asset-skipped", severity="warning", message=message))
                continue
            if name in _NAMES and not name.endswith(".jinja"):
                refuse_placeholder(path, file)
        if path.stat().st_size > MAX_ASSET_BYTES:
            raise InputError(
                "past-limit", f"{path} is past the limit of {MAX_ASSET_BYTES >> 20} MiB. Move it out of the folder."
            )
        assets.append(path)
    return assets, findings


def _is_own(path: Path, folder: Path) -> bool:
    """Assets get published, so a link called LICENSE must not bring along a private file."""
    target = path.resolve()
    if target.name == path.name:
        return True
    if target.is_relative_to(folder.resolve()):
        return not any(part.startswith(".") for part in target.relative_to(folder.resolve()).parts)
    return "blobs" in target.parts and bool(_DIGEST.fullmatch(target.name))
