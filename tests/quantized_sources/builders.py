"""Quantized checkpoints for tests. Each builder also gives the values that the format's own library decodes."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from llmconv.source.quantization.declaration import Declaration
from llmconv.source.quantization.reading import open_quantized_weights
from llmconv.source.weights.tensors import open_weights
from tests.converting import GOLDEN, configure

FIXTURES = GOLDEN / "quantized"
NAMES = (
    *("fp8-block", "ct-fp8-channel", "ct-fp8-block", "ct-w8a8", "ct-w4a16", "ct-w4a16-actorder", "ct-nvfp4"),
    *("mxfp4", "gptq", "gptq-actorder", "gptq-zero", "awq", "bnb-nf4", "bnb-int8"),
)
DOWN = "model.layers.0.mlp.down_proj"
BLOCK = (24, 40)  # it divides no size of a tiny model, so every matrix has partial blocks
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}


def copy_fixture(name, parent, **settings):
    """Returns a copy of a fixture, with these changes to its quantization_config."""
    folder = Path(shutil.copytree(FIXTURES / name, parent / name, ignore=shutil.ignore_patterns("expected*")))
    return configure(folder, quantization_config=read_config(folder)["quantization_config"] | settings)


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def read_weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def open_weight(path, tensors, settings):
    """Saves the tensors of one module, and returns the weight that llmconv finds in them."""
    save_file({f"module.{name}": tensor.contiguous() for name, tensor in tensors.items()}, path)
    config = transformers.PreTrainedConfig()
    (weight,) = open_quantized_weights(open_weights(path), Declaration(path, settings), config)[0].values()
    return weight


def quantize_blocks(weight, block=BLOCK):
    """Returns the FP8 codes, the scales and their product, for a matrix or a stack of matrices."""
    codes, product = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(weight.shape)
    tops, lefts = range(0, weight.shape[-2], block[0]), range(0, weight.shape[-1], block[1])
    scales = torch.empty(*weight.shape[:-2], len(tops), len(lefts))
    for row, top in enumerate(tops):
        for column, left in enumerate(lefts):
            where = (..., slice(top, top + block[0]), slice(left, left + block[1]))
            scale = weight[where].float().abs().amax((-2, -1), keepdim=True) / 448
            codes[where] = (weight[where] / scale).to(codes.dtype)
            scales[..., row, column], product[where] = scale[..., 0, 0], codes[where].float() * scale
    return codes, scales, product


def save_as_fp8(source, parent, pattern=r"layers\..*(_proj|w\d)(\.weight)?$"):
    """Returns a block FP8 copy of a checkpoint, and a float copy that has the products of its codes and scales."""
    quantized, decoded = (Path(shutil.copytree(source, parent / name)) for name in ("fp8", "decoded"))
    stored, products = read_weights(source), read_weights(source)
    for key in [key for key in stored if re.search(pattern, key)]:
        stored[key], stored[f"{key}_scale_inv"], products[key] = quantize_blocks(stored[key])
    save_file(stored, quantized / "model.safetensors")
    save_file(products, decoded / "model.safetensors")
    return configure(quantized, quantization_config=FP8_CONFIG), decoded


def pack(codes, bits):
    """Returns int32 words that each contain consecutive rows of unsigned codes, from the lowest bits."""
    fields = codes.long().unflatten(0, (-1, 32 // bits))
    return sum(fields[:, index] << (bits * index) for index in range(32 // bits)).int()


def save_as_gptq(source, parent, group=32):
    """Returns a symmetric 4-bit GPTQ copy of a checkpoint."""
    folder, stored = Path(shutil.copytree(source, parent / "gptq")), read_weights(source)
    for key in [key for key in stored if re.search(r"layers\..*(_proj|w\d)\.weight$", key)]:
        module, groups = key.removesuffix("weight"), stored.pop(key).float().T.unflatten(0, (-1, group))
        scales = (groups.abs().amax(1) / 7).half()
        codes = ((groups / scales[:, None]).round() + 8).flatten(0, 1)
        stored[f"{module}qweight"], stored[f"{module}scales"] = pack(codes, 4), scales
        stored[f"{module}qzeros"] = pack(torch.full(scales.T.shape, 7), 4).T  # the format stores the zero point minus 1
        stored[f"{module}g_idx"] = (torch.arange(len(codes)) // group).int()
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False}
    return configure(folder, quantization_config=settings)


def assert_same_weights(first, second):
    first, second = read_weights(first), read_weights(second)
    assert first.keys() == second.keys()
    assert not [key for key in first if first[key].dtype != second[key].dtype or not first[key].equal(second[key])]
