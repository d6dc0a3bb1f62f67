"""The worker's actions: load a model with the library, run it, or compile it."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any, Callable

import torch
from safetensors.torch import load, save_file

from . import standins
from .driver import Driver
from .faults import Inconclusive

STALE_GRAPHS = (
    "the artifact's compiled graphs were made with another version of the library or the compiler, or with other "
    "NEURON_CC_FLAGS. Use the same here, or convert again with --compile on this machine."
)


class Session:
    def __init__(self, advance: Callable[[int], None]) -> None:
        self.advance = advance
        self.driver: Driver | None = None
        self.model: Any = None

    @property
    def interpreted(self) -> bool:
        return self.driver is not None

    def interpret(self, code: str, intended_mask: bool) -> None:
        """Load onto the interpreter."""
        self.model = None
        self.driver = Driver(lambda: self.advance(0), intended_mask)
        standins.install(self.driver)
        _import_library()
        # The library runs each graph once on zeros as it loads. `reset` undoes that, so the time would be wasted.
        self.driver.idle = True
        self.model = _execute(code)
        self.driver.idle = False

    def load(self, code: str, graphs: str | None) -> dict[str, Any]:
        """Load onto Neuron cores. `graphs` is the artifact's folder of compiled graphs, if it has one.

        `native` in the result says whether the runtime underneath is registered with torch, as AWS's is.
        """

        def check(graph: bytes) -> None:
            """On a miss in the cache the library compiles anew, and the artifact's own graphs would go untried."""
            if graphs and not any(path.read_bytes() == graph for path in Path(graphs).rglob("*.neff")):
                raise Inconclusive(STALE_GRAPHS)
            self.advance(0)

        _import_library()
        _watch_compiler(check)
        try:
            self.model = _execute(code)
        except FileNotFoundError as error:
            if graphs and "NEFF" in str(error):
                raise Inconclusive(STALE_GRAPHS) from error
            raise
        native = isinstance(torch.ops.neuron._parallel_run_neuron, torch._ops.OpOverloadPacket)
        return {"native": native and not self.interpreted}

    def compile(self, code: str, graphs: str, saves: bool) -> None:
        if not saves:
            os.environ["NEURON_COMPILE_CACHE_URL"] = graphs
        _import_library()
        _watch_compiler(lambda graph: self.advance(1))
        model = _execute(code)
        if saves:
            model.cpu_compile()
            model.save(graphs)
        else:
            model.to_neuron()

    def reset(self) -> None:
        """Zero the KV cache. GPT-2's own `reset` wants an argument, and its decoder's does not."""
        getattr(self.model, "decoder_lm_head", self.model).reset()

    def forward(self, path: str, position: int) -> None:
        """Replace the ids and pad counts in the file by the logits after the last token."""
        inputs = load(Path(path).read_bytes())
        cache_ids = torch.tensor([position], dtype=torch.int32) if position else None
        with torch.no_grad():
            logits = self.model(inputs["ids"], cache_ids, inputs["pads"])
        save_file({"logits": logits.float().contiguous()}, path)


def _watch_compiler(notice: Callable[[bytes], None]) -> None:
    """Pass on each graph that the compiler gives. The library compiles in forked children, which inherit this."""
    compiler: Any = sys.modules["transformers_neuronx.compiler"]
    compile_graph = compiler.compile_hlo_module

    def watched(*arguments: Any, **keywords: Any) -> bytes:
        try:
            graph = compile_graph(*arguments, **keywords)
        except Exception as error:
            raise Inconclusive(f"the compiler failed: {type(error).__name__}: {error}") from error
        notice(graph)
        return graph

    compiler.compile_hlo_module = watched


def _import_library() -> None:
    # With this set the library bypasses the compiler's cache, and writes into a folder of the user's.
    os.environ.pop("NEURONX_DUMP_TO", None)
    # Afresh for each model: several classes keep one model's KV sharding in a default argument, for the next.
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers_neuronx"]:
        del sys.modules[name]
    try:
        importlib.import_module("transformers_neuronx")
    except Exception as error:
        raise Inconclusive(f"transformers-neuronx cannot be imported: {type(error).__name__}: {error}") from error


def _execute(code: str) -> Any:
    """Run llmconv's loading lines, which are never read from an artifact."""
    names: dict[str, Any] = {}
    exec(code, names)
    return names["model"]
