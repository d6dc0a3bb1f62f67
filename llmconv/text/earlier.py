"""Artifacts from before the portable form, which hold a plain copy of the source's tokenizer."""

from pathlib import Path

from llmconv.source.assets import same_bytes
from llmconv.source.checkpoint import Checkpoint
from llmconv.source.tokenizer import SERIALIZED, SETTINGS
from llmconv.text.check import TextCheck
from llmconv.text.reader import TextReader


def allowing_a_copy(
    planned: dict[str, bytes | Path], source: Checkpoint, folder: Path, reader: TextReader
) -> dict[str, bytes | Path]:
    """The files to expect of `folder`: those planned, or a copy of the tokenizer if it holds one that does as well."""
    paths = source.tokenizer_files.paths
    copied = {name: file for name, file in planned.items() if name not in (SERIALIZED, SETTINGS)} | paths
    if copied == planned or not all(same_bytes(folder / name, path) for name, path in paths.items()):
        return planned
    if any((folder / name).exists() for name in {SERIALIZED, SETTINGS} - paths.keys()):
        return planned
    check = TextCheck(source, folder, reader)
    check.run()
    return copied if all(finding.severity == "info" for finding in check.findings) else planned
