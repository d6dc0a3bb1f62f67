"""The licence fields of a model card: the YAML between two `---` lines at the top of README.md."""

import re
from pathlib import Path

import yaml

from llmconv.errors import InputError
from llmconv.report import Finding, Licence
from llmconv.source.assets import is_own
from llmconv.source.files import cause_of, reading

CARD = "README.md"
LICENCE_FIELDS = ("license", "license_name", "license_link")
MAX_METADATA_BYTES = 2**20
MAX_FIELD_CHARACTERS = 2048
_METADATA = re.compile(r"\s*---[ \t]*\r?\n(.*?)(?:^---[ \t]*\r?$|\Z)", re.DOTALL | re.MULTILINE)
_LICENCE_ENTRY = re.compile(
    rf"""^["']?(?:{"|".join(LICENCE_FIELDS)})["']? *:.*(?:\n(?:[ \t-].*|\r?$))*""", re.MULTILINE
)


def source_licence(folder: Path) -> tuple[Licence, list[Finding]]:
    """The fields of a source's card, or none and a warning if they cannot be read."""
    path = folder / CARD
    if not path.is_file() or not is_own(path, folder):
        return {}, []
    try:
        return read_licence(path), []
    except InputError as error:
        message = f"The model card's licence was not carried over. {error}"
        return {}, [Finding(code="licence-unreadable", severity="warning", message=message)]


def read_licence(path: Path) -> Licence:
    """Each licence field that the card has. Only those entries are parsed, so a slip in another costs nothing."""
    with reading(path) as file:
        metadata = _METADATA.match(file.read(MAX_METADATA_BYTES).decode("utf-8-sig", errors="replace"))
    entries = "\n".join(_LICENCE_ENTRY.findall(metadata[1])) if metadata else ""
    try:
        if len(entries) > len(LICENCE_FIELDS) * MAX_FIELD_CHARACTERS:
            raise ValueError(f"they are past the limit of {MAX_FIELD_CHARACTERS:,} characters each")
        fields = yaml.load(entries, yaml.BaseLoader) or {}  # this loader builds only strings, lists and dicts
        licence = {name: fields[name] for name in LICENCE_FIELDS if fields.get(name) not in (None, "", "null", "~")}
        for name, value in licence.items():
            if not all(isinstance(part, str) for part in (value if isinstance(value, list) else [value])):
                raise ValueError(f"{name} is neither text nor a list of texts")
    except (yaml.YAMLError, ValueError, AttributeError, RecursionError) as error:
        problem = f"The licence fields of {path} cannot be read: {cause_of(error)}. Correct them."
        raise InputError("bad-card", problem) from error
    return licence
