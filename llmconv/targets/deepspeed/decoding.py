"""Runs decode steps as CUDA graphs. One launch covers the whole model, whereas eager decoding is bound by the host."""

import gc
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmconv.options import Options
from llmconv.system import progress
from llmconv.targets.deepspeed import limits
from llmconv.targets.deepspeed.engine import KernelEngine
from llmconv.targets.deepspeed.files import DeepSpeedFiles
from llmconv.targets.deepspeed.group import Group

SWITCH = "LLMCONV_CUDA_GRAPHS"  # set to 0 to decode eagerly
MOST_GRAPHS = 8  # for each model; the least recently used graph is dropped

Attend = Callable[[int, Tensor], Tensor]  # takes a layer's index and its QKV, and returns the attention context


@dataclass(frozen=True)
class _Step:
    """A graph from token ids to logits, and the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    ids: Tensor
    padding: Tensor
    logits: Tensor


class GraphEngine(KernelEngine):
    """Prefills as `KernelEngine` does, and replays a CUDA graph for each decode step. Multi-rank models decode eagerly.

    A graph contains llmconv's attention kernel, and DeepSpeed's other kernels unless `GatedRmsLayers` replaces them.
    It fixes the batch size and the workspace address, so graphs are cached under these two values. Lengths, padding and
    the KV cache address are read from GPU memory, so one graph serves any sequence.
    """

    def __init__(self, files: DeepSpeedFiles, options: Options, group: Group) -> None:
        super().__init__(files, options, group)
        self._steps: dict[tuple[int, int], _Step] = {}
        self.uses_graphs = options.tp_size == 1 and os.environ.get(SWITCH) != "0" and self._build_kernels()

    def start(self, length: int | None = None) -> None:
        super().start(length)
        self._step: _Step | None = None

    @torch.inference_mode(False)
    def _build_kernels(self) -> bool:
        """Compiles the Triton kernels by running them once, and returns whether that worked."""
        spec, zeros = self.spec, partial(torch.zeros, dtype=self._dtype, device=self.device)
        try:
            with progress.step("Building the decoding kernels"), self._disable_autocast():
                # These modules import Triton.
                from llmconv.targets.deepspeed.decode_attention import DecodeAttention
                from llmconv.targets.deepspeed.decode_layers import GatedRmsLayers

                self._attention = DecodeAttention(spec, self.options.max_length, self.device)
                keys, values = zeros(2, 1, spec.heads, 1, spec.head_dim)
                self._attention.use([(keys, values)] * spec.layers)
                self._attention(0, zeros(1, 1, spec.qkv_width), zeros(1, dtype=torch.long))
                self._rms_layers = GatedRmsLayers(spec, self._layers, self.device) if spec.norm == "rms" else None
                if self._rms_layers:
                    self._rms_layers(zeros(1, 1, spec.hidden), lambda *_: zeros(1, 1, spec.attention_width))
                self._capture = Capturer()
        except Exception as error:  # Triton, its C compiler and ptxas share no exception class
            warnings.warn(
                "Triton could not build llmconv's decoding kernels, so decoding runs without CUDA graphs and "
                f"is slower. Set {SWITCH}=0 to skip this build. Triton's error: {str(error)[-1000:]}",
                stacklevel=2,
            )
            return False
        return True

    def _run(self, ids: Tensor, mask: Tensor, last_only: bool) -> Tensor:
        if not (self.uses_graphs and self._cached):
            return super()._run(ids, mask, last_only)
        self._attention.seek(self._cached)
        if self._step is None:
            self._attention.use([self._get_kv_cache(layer) for layer in self._layers])
            self._step = self._get_step(len(ids))
            self._step.padding.zero_()
        step = self._step
        if self._padded:
            torch.sum(mask == 0, 1, out=step.padding)
        step.ids.copy_(ids)
        step.graph.replay()
        self._cached += 1
        return step.logits.clone()

    def _get_kv_cache(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Returns the prompt's keys and values as [batch, heads, positions, head_dim], with room for more positions."""
        keys, values = layer.layer_past
        # DeepSpeed's ALiBi class keeps its KV cache outside the workspace, and copies the cache to add a token.
        if keys.dim() == 3:
            cache = keys.new_empty(2, len(keys), self._length, self.spec.head_dim)
            cache[0, :, : self._cached], cache[1, :, : self._cached] = keys.mT, values
            layer.layer_past = keys, values = cache.unflatten(1, (self._batch_size, -1)).unbind()
        return keys, values

    def _get_step(self, batch_size: int) -> _Step:
        """Returns the cached graph for this batch size, or captures a new graph."""
        key = batch_size, self._workspace_address()
        # Removing and reinserting the key keeps the least recently used graph first in the dict.
        self._steps[key] = step = self._steps.pop(key, None) or self._capture_step(batch_size)
        if len(self._steps) > MOST_GRAPHS:
            del self._steps[next(iter(self._steps))]
        return step

    def _workspace_address(self) -> int:
        """Returns the current address of DeepSpeed's workspace, which the prefill of any model can move.

        DeepSpeed does not expose the address, but it writes the result of a matmul there.
        """
        square = torch.zeros(limits.VECTOR, limits.VECTOR, dtype=self._dtype, device=self.device)
        return self._layers[0].mlp.vector_matmul_func(input=square[None, :1], weight=square).data_ptr()

    @torch.inference_mode(False)  # a later call may write these tensors outside that mode
    @torch.no_grad()
    def _capture_step(self, batch_size: int) -> _Step:
        """Captures and returns a decode step.

        Writes garbage to the next cache position, which the first replay overwrites.
        """
        ids = torch.zeros(batch_size, 1, dtype=torch.long, device=self.device)
        padding = torch.zeros(batch_size, dtype=torch.long, device=self.device)
        beside = next((step.graph for step in self._steps.values()), None)
        graph, logits = self._capture(partial(self._decode, ids, padding), beside)
        return _Step(graph, ids, padding, logits)

    def _decode(self, ids: Tensor, padding: Tensor) -> Tensor:
        """Returns the logits of one decode step."""
        hidden = self._embed(ids, lambda: (self._attention.position - padding).clamp(min=0)[:, None])
        run_layers = self._rms_layers or self._run_deepspeed_layers
        return self._compute_logits(run_layers(hidden, partial(self._attention, padding=padding)))

    def _run_deepspeed_layers(self, hidden: Tensor, attend: Attend) -> Tensor:
        """Runs DeepSpeed's layers for one decode step, with their attention temporarily replaced by `attend`."""
        for index, layer in enumerate(self._layers):

            def compute_attention(qkv_out: Any, layer_past: Any, index: int = index, **_: Any) -> tuple[Tensor, ...]:
                return attend(index, qkv_out if isinstance(qkv_out, Tensor) else qkv_out[0]), *layer_past

            layer.attention.compute_attention = compute_attention
            try:
                hidden = layer.forward(self._add_spare_tokens(hidden))
            finally:
                del layer.attention.compute_attention
        return hidden


class Capturer:
    """Captures all graphs on one dedicated stream, because PyTorch reuses freed memory only within a stream."""

    def __init__(self) -> None:
        # PyTorch hands out 32 streams of each priority in turn, and keeps a cuBLAS workspace for each stream. A
        # workspace that other code allocated could be freed while a graph uses it, so avoid the default priority.
        self._stream = torch.cuda.Stream(priority=-1)

    def __call__(
        self, work: Callable[[], Tensor], beside: torch.cuda.CUDAGraph | None
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Returns a CUDA graph of `work`, and its output tensor.

        The graph shares a memory pool with the graph `beside`, so the two graphs must not run at the same time.
        """
        work()  # libraries initialize on their first call, which is not allowed during a capture
        graph, gc_was_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing a dropped model's graphs would break the capture
        try:
            # torch.cuda.graph would also empty the allocator's cache, at a cost to the whole process.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(beside.pool() if beside else None, capture_error_mode="thread_local")
                try:
                    return graph, work()
                finally:
                    graph.capture_end()
        finally:
            if gc_was_enabled:
                gc.enable()
