"""How hard to look."""

from dataclasses import dataclass, field
from pathlib import Path

from llmconv.errors import InputError

CHECKS = ("auto", "emulator", "graph", "device", "none")


@dataclass(frozen=True)
class Method:
    level: str = "auto"
    prompts: list[str] = field(default_factory=list)
    thorough: bool = False
    neuron_python: Path | None = None

    def __post_init__(self) -> None:
        if self.level not in CHECKS:
            raise InputError("bad-option", f"--check {self.level!r} is not one of {', '.join(CHECKS)}.")
        if self.level == "none" and (self.prompts or self.thorough):
            raise InputError("bad-option", "--prompts and --thorough do nothing with --check none. Leave one out.")

    def require_tokenizer(self, tokenizer: object) -> None:
        if self.prompts and tokenizer is None:
            raise InputError("no-tokenizer", "--prompts needs the model's tokenizer. Put its files beside the weights.")
