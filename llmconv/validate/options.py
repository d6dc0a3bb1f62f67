"""The options that say which checks to run."""

from dataclasses import dataclass, field

from llmconv.errors import InputError
from llmconv.source.tokenizer import TokenizerFiles
from llmconv.targets.runtime import Machine
from llmconv.text.chat import render
from llmconv.text.samples import CONVERSATIONS
from llmconv.validate.prompts import Prompts

CHECKS = ("auto", "emulator", "graph", "device", "none")


@dataclass(frozen=True)
class CheckOptions:
    """Which checks to run, on which of the user's texts, and where. `level` is one of CHECKS."""

    level: str = "auto"
    prompts: Prompts = field(default_factory=Prompts)
    thorough: bool = False
    machine: Machine = field(default_factory=Machine)

    def __post_init__(self) -> None:
        if self.level not in CHECKS:
            raise InputError("bad-option", f"--check {self.level!r} is not one of {', '.join(CHECKS)}.")
        if self.level == "none" and (self.prompts or self.thorough):
            raise InputError("bad-option", "--prompts and --thorough do nothing with --check none. Leave one out.")

    def require_text(self, files: TokenizerFiles) -> None:
        """Refuses a tokenizer or a template that cannot be used, and prompts that they could not encode."""
        if files.tokenizer is not None:
            render(files, list(CONVERSATIONS.values()))
        self.prompts.ids(files)
