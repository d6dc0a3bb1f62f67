"""The exceptions, one for each exit code."""

from __future__ import annotations

from typing import Any


class LlmconvError(Exception):
    """A failure whose message names the file or tensor, the cause and the next step. `code` is a stable name."""

    exit_code = 2

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class ArtifactError(LlmconvError):
    """The artifact differs from its source, or from its manifest. `report` is the `Report`, where checks ran."""

    exit_code = 1

    def __init__(self, code: str, message: str, report: Any = None) -> None:
        super().__init__(code, message)
        self.report = report


class InputError(LlmconvError):
    """Bad usage, or a source that is missing, corrupt or ambiguous."""

    exit_code = 2


class UnsupportedError(LlmconvError):
    """The model is sound, but the target cannot compute it as asked."""

    exit_code = 3


class MachineError(LlmconvError):
    """The environment: disk space, permissions, a missing runtime, a store that cannot be reached."""

    exit_code = 4
