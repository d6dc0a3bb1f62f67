"""A buffer is reused only when nothing can see its old values, and reusing it changes no file."""

import pytest
import torch

import llmconv
from llmconv.release.manifest import read_manifest
from llmconv.system import buffers
from llmconv.system.buffers import allocate, reuse_buffers


@pytest.fixture
def reuse_small_buffers(monkeypatch):
    monkeypatch.setattr(buffers, "MIN_BYTES", 1)


@pytest.mark.parametrize("keep", [lambda each: each[1:].T, lambda each: each.numpy(), torch.Tensor.untyped_storage])
def test_a_buffer_is_reused_only_after_its_last_view_is_dropped(reuse_small_buffers, keep):
    with reuse_buffers():
        first = allocate((4, 6), torch.float32)
        address, view = first.data_ptr(), keep(first)
        del first
        second = allocate((4, 6), torch.float32)
        assert second.data_ptr() != address
        del view
        decoys = [torch.empty(24) for _ in range(50)]  # these would take the memory if it had been freed
        third = allocate((48,), torch.bfloat16)
        assert third.data_ptr() == address and (third.shape, third.dtype) == ((48,), torch.bfloat16)
        assert address not in [each.data_ptr() for each in decoys]


def test_a_tensor_outlives_the_block(reuse_small_buffers):
    with reuse_buffers():
        kept = allocate((100,), torch.float32).fill_(7)
    with reuse_buffers():
        allocate((100,), torch.float32).fill_(0)
    assert (kept == 7).all()


@pytest.mark.parametrize(
    ("converter", "family", "options"),
    [
        (llmconv.to_neuron, "gptj", {}),
        (llmconv.to_deepspeed, "llama", {"mp": 2}),
        (llmconv.to_nxd, "mixtral", {"tp": 2}),
    ],
)
def test_reusing_buffers_changes_no_byte(tiny_source, tmp_path, monkeypatch, converter, family, options):
    source = tiny_source(family, num_hidden_layers=4, vocab_size=72)
    converter(source, tmp_path / "fresh", check="none", **options)
    monkeypatch.setattr(buffers, "MIN_BYTES", 1)
    assert converter(source, tmp_path / "reused", check="emulator", **options).verdict == "pass"
    fresh, reused = (read_manifest(tmp_path / name).files for name in ("fresh", "reused"))
    assert {name for name in fresh if fresh[name] != reused[name]} <= {"README.md", "llmconv-report.html"}
