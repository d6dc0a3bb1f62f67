"""A standard folder as a target."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from llmconv.convert.plan import Plan
from llmconv.options import Dtype
from llmconv.source.checkpoint import Checkpoint
from llmconv.targets.base import CheckpointTarget
from llmconv.targets.hf import limits, loading
from llmconv.targets.hf.files import HfFiles
from llmconv.targets.hf.options import HfOptions
from llmconv.targets.hf.plan import plan_hf, stored_dtype


class HfTarget(CheckpointTarget[HfOptions]):
    Options = HfOptions
    offer = "`llmconv hf` writes it as a checked standard folder, for transformers, vLLM or SGLang."

    def model_types(self) -> Collection[str]:
        return limits.model_types()

    def vet(self, config: Any) -> None:
        limits.vet(config)

    def max_length(self, config: Any) -> int | None:
        return limits.max_length(config)

    def stored_dtype(self, checkpoint: Checkpoint) -> Dtype:
        return stored_dtype(checkpoint)

    def plan(self, checkpoint: Checkpoint, options: HfOptions) -> Plan:
        return plan_hf(checkpoint, options)

    def files(self, folder: Path, options: HfOptions) -> HfFiles:
        return HfFiles(folder, options)

    def load(self, folder: Path) -> Any:
        return loading.load(folder)

    def generate(self, folder: Path, ids: list[int], count: int) -> list[int]:
        return loading.generate(folder, ids, count)


TARGET = HfTarget()
