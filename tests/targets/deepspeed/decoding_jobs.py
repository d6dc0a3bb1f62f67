"""Graph decoding without a GPU: Triton's interpreter, and stubs for DeepSpeed's workspace and for CUDA graphs."""

import os
import warnings
from types import SimpleNamespace
from unittest import mock

import torch

from llmconv.release.manifest import read_manifest
from llmconv.targets.deepspeed import decoding
from llmconv.targets.deepspeed.files import DeepSpeedFiles
from llmconv.targets.deepspeed.group import Group
from llmconv.targets.deepspeed.runtime import teacher_forced
from tests.targets.deepspeed.cpu_kernels import CpuKernels


class WorkspaceKernels(CpuKernels):
    """Also has a workspace that moves when it grows, and caches with NaN at the positions that nothing wrote."""

    def __init__(self):
        super().__init__()
        self.workspaces, self.size = [], 0

    def allocate_workspace(self, *arguments):
        super().allocate_workspace(*arguments)
        if self.batch_size * self.capacity > self.size:
            self.workspaces.append(torch.empty(2**16))  # the old ones are kept, so that no address comes back
        self.size = self.batch_size * self.capacity

    def vector_matmul(self, x, weight, *_):
        product = x @ weight
        return self.workspaces[-1][: product.numel()].view_as(product).copy_(product)

    def softmax_context(self, *arguments):
        context, keys, values = super().softmax_context(*arguments)
        batch_size, heads, tokens, size = keys.shape
        cache = torch.full((2, batch_size, heads, self.capacity, size), torch.nan)[:, :, :, :tokens]
        return context, *cache.copy_(torch.stack([keys, values]))


class Capturer:
    """Its graphs run their work again, and fail where a real one would write into a freed workspace."""

    kernels, captures = WorkspaceKernels(), 0

    def __call__(self, work, beside):
        Capturer.captures += 1
        workspace, output = self.kernels.workspaces[-1], work().clone()

        def replay():
            assert self.kernels.workspaces[-1] is workspace
            output.copy_(work())

        return SimpleNamespace(replay=replay), output


def engine_for(artifact):
    options = read_manifest(artifact).options
    return decoding.GraphEngine(DeepSpeedFiles(artifact, options), options, Group(torch.device("cpu")))


def decode_on_cpu(rendezvous, artifacts, runs, turns):
    """All that the tests need, in one job, because it takes seconds to start."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "TRITON_INTERPRET": "1", decoding.SWITCH: "1"}
    from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

    from llmconv.targets.deepspeed import decode_attention

    BaseOp.inference_module, decoding.Capturer, decoding.MOST_GRAPHS = Capturer.kernels, Capturer, 2
    decode_attention.MOST_PARTS, decode_attention.TILE = 2, 1024  # two parts, of several blocks each
    engines = {name: engine_for(artifact) for name, artifact in artifacts.items()}
    results = {"logits": {name: [teacher_forced(engine, run) for run in runs] for name, engine in engines.items()}}
    results["uses_graphs"] = {name: engine.uses_graphs for name, engine in engines.items()}

    with torch.autocast("cpu", torch.float16):
        results["autocast"] = teacher_forced(engine_for(artifacts["gated-gelu"]), runs[-1])

    results["turns"] = []
    for name, run in turns:
        before = Capturer.captures
        logits = teacher_forced(engines[name], run)
        results["turns"].append((logits, Capturer.captures - before, len(engines[name]._steps)))

    name, run = turns[0]
    engines[name].start()
    prompt = engines[name].step(run.ids[:, :-3], run.mask[:, :-3])
    results["appended"] = torch.cat([prompt, engines[name].step(run.ids[:, -3:], run.mask)], 1)

    failing = mock.patch.object(decode_attention.DecodeAttention, "__call__", side_effect=RuntimeError("no compiler"))
    for cause, patch in {"switch": mock.patch.dict(os.environ, {decoding.SWITCH: "0"}), "triton": failing}.items():
        with patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            engine = engine_for(artifacts[name])
        results[cause] = engine.uses_graphs, [str(warning.message) for warning in caught], teacher_forced(engine, run)
    return results
