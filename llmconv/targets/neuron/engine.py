"""A model that a worker has loaded with the real library."""

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from llmconv.processes.connection import Connection
from llmconv.progress import Advance
from llmconv.targets.runtime import Run

STEP_TIMEOUT = 30 * 60  # for one graph: the interpreter reports after each


class LibraryEngine:
    """An `Engine` whose steps give the last position's logits alone, as the library's do."""

    def __init__(self, worker: Connection, details: dict[str, str]) -> None:
        self.worker = worker
        self.details = details  # hardware and versions

    def start(self) -> None:
        self.worker.ask("reset", STEP_TIMEOUT)

    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        position = mask.shape[1] - ids.shape[1]
        if ids.shape[1] > 1 and (position or not last_only):
            raise ValueError("The library takes several tokens only as a prompt, and gives logits for the last alone.")
        path = self.worker.scratch / "step.safetensors"
        pads = (mask.cumsum(1) == 0).sum(1, dtype=torch.int32)
        save_file({"ids": ids.contiguous(), "pads": pads}, path)
        self.worker.ask("forward", STEP_TIMEOUT, path=str(path), position=position)
        return load(path.read_bytes())["logits"][:, None]

    def play(self, run: Run, advance: Advance) -> Tensor:
        """Plays one run, and returns the logits at its positions."""
        self.start()
        wanted, logits, start = set(run.positions), [], 0
        for end in range(run.prompt_length, run.positions[-1] + 2):
            result = self.step(run.ids[:, start:end], run.mask[:, :end], last_only=True)
            if end - 1 in wanted:
                logits.append(result)
            advance(end - start)
            start = end
        return torch.cat(logits, dim=1)
