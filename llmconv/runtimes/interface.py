"""What validation and generation ask of a runtime."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from llmconv.options import Level, Options
from llmconv.policies.spec import Spec


@dataclass(frozen=True)
class Run:
    """A teacher-forced batch: the first `prompt_length` tokens go in one call, and the rest one by one."""

    ids: Tensor  # [rows, tokens], int64
    mask: Tensor  # [rows, tokens], int64, 0 on left padding
    prompt_length: int
    positions: tuple[int, ...]  # ascending, counted with padding: the tokens after which logits are wanted


@dataclass(frozen=True)
class Observed:
    logits: list[Tensor]  # for each run, f32 [rows, positions, vocab] on the CPU
    repeated: list[Tensor] | None  # on a device, the same from a second pass over all the runs
    details: dict[str, str]  # hardware and versions, for the manifest


class RealRuntime(Protocol):
    def obstacle(self, level: Level, spec: Spec, options: Options) -> str | None:
        """Why this machine cannot run the level on this model, memory included, and what to do. None if it can."""

    def seconds(self, level: Level, spec: Spec, options: Options, runs: list[Run]) -> float:
        """A rough estimate of `observe`'s time, by which `--check auto` decides."""

    def observe(self, level: Level, folder: Path, options: Options, runs: list[Run]) -> Observed:
        """Run a folder that may have no manifest yet.

        Raises `ArtifactError` where the runtime rejects the artifact, and `MachineError` where it cannot tell.
        """


class Engine(Protocol):
    """A whole model with a KV cache."""

    def start(self) -> None:
        """Forget the cache. The next step is a prompt."""

    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        """f32 logits [rows, new tokens or 1, vocab]. `mask` covers the cached tokens and the new ones."""
