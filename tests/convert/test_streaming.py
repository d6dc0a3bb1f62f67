"""The streaming writer against the safetensors library."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from llmconv.convert import streaming
from llmconv.convert.plan import Name, Output, WeightFile
from llmconv.convert.sink import Sink
from llmconv.policies.model import Lazy
from llmconv.report import Place


@pytest.fixture
def disk():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def output(key, tensor, shape=None):
    lazy = Lazy.stored(key, shape or tuple(tensor.shape), tensor.dtype, lambda: tensor)
    return Output(Name(key), Place(stage="head"), lazy, tensor.dtype)


def test_the_library_reads_back_any_dtype_shape_and_strides(tmp_path, monkeypatch, disk):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 50)
    values = torch.arange(105.0).view(7, 15)
    tensors = {
        "odd": values[0].bfloat16(),
        "transposed": values.T,
        "sliced": values.half()[:, 3:8],
        "scalar": values[1, 1],
    }
    tensors |= {"empty": values[:0], "flags": values > 9, "counts": values.long(), "one": values[:1, 3]}
    file = WeightFile("model.safetensors", "safetensors", [output(*each) for each in tensors.items()])
    digest = streaming.write_one(file, Sink(tmp_path / file.path, disk), lambda size: None)
    torch.testing.assert_close(load_file(tmp_path / file.path), tensors, rtol=0, atol=0)
    assert digest.sha256 == hashlib.sha256((tmp_path / file.path).read_bytes()).hexdigest()
    with safe_open(tmp_path / file.path, "pt") as opened:
        assert opened.metadata() == {"format": "pt"}


def test_a_tensor_that_is_not_as_planned_stops_the_writer(tmp_path, disk):
    file = WeightFile("model.safetensors", "safetensors", [output("w", torch.zeros(2, 3), (3, 2))])
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3, 2\)"):
        streaming.write_one(file, Sink(tmp_path / file.path, disk), lambda size: None)


@pytest.mark.parametrize("shape", [(96, 1500), (1500, 96), (700, 300), (2, 70_000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_large_transposed_matrix_is_copied_whole(shape, dtype):
    matrix = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(0)).bfloat16()
    lazy = Lazy.stored("key", tuple(matrix.shape), matrix.dtype, lambda: matrix).transposed()
    loaded = Output(Name("key"), Place(stage="head"), lazy, dtype).load()
    assert loaded.is_contiguous() and torch.equal(loaded, matrix.T.to(dtype))
