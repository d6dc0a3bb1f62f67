"""The worker's actions: load a model with the library, run it, or compile it."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file

from .cpu import CpuModel, FilesRejected

# How the library's model code turns down a config or a tensor.
REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, ValueError)


class Session:
    """Each `code` is llmconv's own loading lines, and is never read from an artifact."""

    def __init__(self) -> None:
        self.model: Any = None
        self.on_cpu = False  # and past the imports, so that the artifact is all that is left to go wrong
        self.vocab = 0
        os.environ["BASE_COMPILE_WORK_DIR"] = os.path.abspath("compiler")  # by default all users share one in /tmp

    def blames_artifact(self, error: Exception) -> bool:
        """On a device the library checks nothing of the files, so what it raises there is no fault of theirs."""
        ours = isinstance(error, NotImplementedError) or any(word in str(error) for word in ("Mock", "allocate"))
        return isinstance(error, FilesRejected) or (self.on_cpu and isinstance(error, REFUSALS) and not ours)

    def load_on_cpu(self, code: str, module: str, files: list[str], unwritten: list[str]) -> None:
        """`unwritten` has the endings of the keys that the model has and AWS's sharder leaves out."""
        from . import standins

        self.model, self.on_cpu = None, False
        standins.install()
        importlib.import_module(module)
        self.on_cpu = True
        names = _run(code)
        self.model, self.vocab = CpuModel(names["Model"], names["config"], files, unwritten), names["config"].vocab_size

    def load_on_device(self, code: str) -> dict[str, Any]:
        """`native` in the result says whether a compiled program is what will run."""
        self.model = _run(code)["model"]
        self.vocab = self.model.config.vocab_size
        return {"native": isinstance(self.model.traced_model, torch.jit.ScriptModule)}

    def compile(self, code: str, graphs: str) -> None:
        names = _run(code)
        names["Model"](graphs, names["config"]).compile(graphs)

    def reset(self) -> None:
        self.model.reset()

    def forward(self, path: str, position: int) -> None:
        """Replaces the ids in the file by the logits after the last token."""
        ids = load(Path(path).read_bytes())["ids"]
        rows, count = ids.shape
        mask = torch.ones(rows, position or count, dtype=torch.int64)  # in decoding, of the cached tokens alone
        positions = torch.arange(position, position + count).repeat(rows, 1)
        with torch.no_grad():
            logits = self.model(input_ids=ids, attention_mask=mask, position_ids=positions).logits
        save_file({"logits": logits[:, -1, : self.vocab].float().contiguous()}, path)


def _run(code: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(code, names)
    return names
