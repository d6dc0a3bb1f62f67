"""The options that say which checks to run."""

from dataclasses import dataclass, field

from llmconv.errors import InputError
from llmconv.targets.runtime import Machine

CHECKS = ("auto", "emulator", "graph", "device", "none")


@dataclass(frozen=True)
class CheckOptions:
    """Which checks to run, on which of the user's texts, and where. `level` is one of CHECKS."""

    level: str = "auto"
    prompts: list[str] = field(default_factory=list)
    thorough: bool = False
    machine: Machine = field(default_factory=Machine)

    def __post_init__(self) -> None:
        if self.level not in CHECKS:
            raise InputError("bad-option", f"--check {self.level!r} is not one of {', '.join(CHECKS)}.")
        if self.level == "none" and (self.prompts or self.thorough):
            raise InputError("bad-option", "--prompts and --thorough do nothing with --check none. Leave one out.")

    def require_tokenizer(self, tokenizer: object) -> None:
        """Refuses prompts that the source could not encode."""
        if self.prompts and tokenizer is None:
            raise InputError("no-tokenizer", "--prompts needs the model's tokenizer. Put its files beside the weights.")
