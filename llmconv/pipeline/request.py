"""Sorts a command's keywords into what they bear on: the target, the checks, the machine and the output."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmconv.options import TARGET_OPTIONS
from llmconv.targets.runtime import Machine
from llmconv.validate.options import CheckOptions
from llmconv.validate.prompts import read_prompts

Where = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """All that a conversion is asked for, apart from the source and the target's options."""

    output: Path | None
    check_options: CheckOptions
    repair: bool
    strict: bool
    dry_run: bool
    force: bool


def take_machine(keywords: dict[str, Any]) -> Machine:
    """Removes each `NAME_python` from `keywords`."""
    named = {name: keywords.pop(f"{name}_python", None) for name in TARGET_OPTIONS}
    return Machine({name: Path(python) for name, python in named.items() if python is not None})


def take_check_options(keywords: dict[str, Any]) -> CheckOptions:
    """Removes the options of the checks from `keywords`."""
    level, prompts, thorough = (keywords.pop(name) for name in ("check", "prompts", "thorough"))
    return CheckOptions(level, [] if prompts is None else read_prompts(Path(prompts)), thorough, take_machine(keywords))


def take_request(keywords: dict[str, Any]) -> Request:
    """Removes from `keywords` all but the source's and the target's own."""
    output = keywords.pop("output")
    switches = {name: keywords.pop(name) for name in ("repair", "strict", "dry_run", "force")}
    return Request(None if output is None else Path(output), take_check_options(keywords), **switches)
