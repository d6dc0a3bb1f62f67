"""Reads `--prompts`: one prompt to a line, as plain text or, in a .jsonl file, as JSON."""

import json
from pathlib import Path
from typing import Any

from llmconv.errors import InputError

MAX_BYTES = 2**20
MAX_PROMPTS = 256


def read_prompts(path: Path) -> list[str]:
    """Reads the file, and refuses one that is empty, malformed or past the limits."""

    def bad(problem: str) -> InputError:
        return InputError("bad-prompts", f"{path} {problem}")

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError as error:
        raise bad("is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise bad(f"cannot be read: {error.strerror}. Check the path given to --prompts.") from error
    if "\0" in text:
        raise bad("holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(text) > MAX_BYTES or len(lines) > MAX_PROMPTS:
        raise bad(f"is past the limit of {MAX_PROMPTS} prompts and {MAX_BYTES:,} characters. Give a sample of it.")
    if not lines:
        raise bad("holds no prompts. Put one on each line.")
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return [line for _, line in lines]

    prompts = []
    for number, line in lines:
        try:
            value = json.loads(line)
            prompt: Any = value.get("prompt", value.get("text")) if isinstance(value, dict) else value
            prompts.append(prompt.encode().decode())  # only a string passes, and no half of a surrogate pair
        except (ValueError, AttributeError, RecursionError) as error:
            raise bad(f'line {number} must be a JSON string, or an object with a "prompt" or "text".') from error
    return prompts
