"""A quantized source with experts, towers, multi-token prediction, adapters, shards, re-runs and a tokenizer."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import llmconv
from llmconv.source.quantization.tensor import QuantizedTensor
from tests import tiny
from tests.converting import check_again, codes, configure, edit, open_source
from tests.multimodal import builders as multimodal
from tests.quantized_sources.builders import (
    DOWN,
    FIXTURES,
    FP8_CONFIG,
    assert_same_weights,
    copy_fixture,
    read_config,
    read_weights,
    save_as_fp8,
    save_as_gptq,
)
from tests.text.sources import build_byte_tokenizer


def assert_converts_as_its_float_copy(convert, source, tmp_path, **options):
    quantized, decoded = save_as_fp8(source, tmp_path)
    report = convert(quantized, "hf", **options)
    assert report.verdict != "fail" and "source-dequantized" in codes(report)
    assert_same_weights(report.artifact, convert(decoded, "hf", check="none", **options).artifact)
    return report


@pytest.mark.parametrize("stacked", (False, True))
def test_experts(convert, tmp_path, stacked):
    tiny.build("qwen3_moe", vocab_size=68).save_pretrained(tmp_path / "moe", save_original_format=not stacked)
    report = assert_converts_as_its_float_copy(convert, tmp_path / "moe", tmp_path)
    assert ("experts-unfused" in codes(report)) == stacked
    assert convert(tmp_path / "fp8", "nxd", 2, length=32).verdict == "pass"


@pytest.mark.parametrize("target", ("hf", "nxd"))
def test_experts_with_packed_codes_are_read_one_at_a_time(convert, tmp_path, monkeypatch, target):
    monkeypatch.setattr("llmconv.reference.stepping.MAX_WHOLE_STACK", 0)
    source = save_as_gptq(tiny.save(tmp_path / "moe", "qwen3_moe", dtype=torch.float16, vocab_size=72), tmp_path)
    report = convert(source, target, 2, "f16", 32)
    assert report.verdict == "pass" and "source-dequantized" in codes(report)


def test_a_shard_decodes_only_its_own_part(monkeypatch):
    down = open_source(FIXTURES / "gptq-actorder").model.layers[0]["down.weight"]
    whole, shapes, decode = down.load(torch.float32), [], QuantizedTensor.decode
    monkeypatch.setattr(QuantizedTensor, "decode", lambda self, dtype: shapes.append(self.shape) or decode(self, dtype))
    assert down.shard("down.weight", 1, 2).transposed().load(torch.bfloat16).equal(whole[:, 80:].T.bfloat16())
    assert down.moved(lambda tensor: tensor[[1, 0]], (2, 160)).load(torch.float32).equal(whole[[1, 0]])
    assert shapes == [(80, 64), (64, 160)]


@pytest.mark.parametrize("text_only", (False, True))
def test_a_multimodal_model(convert, tmp_path, text_only):
    source = multimodal.save(tmp_path / "source", "mistral3")
    report = assert_converts_as_its_float_copy(convert, source, tmp_path, text_only=text_only)
    assert "quantization_config" not in json.dumps(read_config(report.artifact))
    text_config = read_config(source)["text_config"] | {"quantization_config": FP8_CONFIG}
    nested = configure(tmp_path / "fp8", quantization_config=None, text_config=text_config)
    assert read_config(convert(nested, "hf", check="none", text_only=text_only).artifact) == read_config(
        report.artifact
    )


def test_an_adapter_on_stacked_experts_that_text_only_splits(convert, tmp_path):
    source = multimodal.save(tmp_path / "source", "qwen3_vl_moe")
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    multimodal.adapt(multimodal.load(source), tmp_path / "lora", target_modules=[], target_parameters=stacks)
    assert_converts_as_its_float_copy(convert, source, tmp_path, text_only=True, adapter=tmp_path / "lora")


def test_multi_token_prediction_layers(convert, tmp_path):
    multimodal.save_with_mtp_layer(tmp_path / "source")
    report = assert_converts_as_its_float_copy(convert, tmp_path / "source", tmp_path)
    assert "model.layers.4.eh_proj.weight" in read_weights(report.artifact)


def test_conv1d_weights_that_bitsandbytes_transposed(convert, tiny_source, tmp_path):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_source("gpt2"), quantization_config=settings)
    model.save_pretrained(tmp_path / "nf4")
    found, original = read_weights(convert(tmp_path / "nf4", "hf").artifact), read_weights(tiny_source("gpt2"))
    key = "transformer.h.0.attn.c_proj.weight"  # it is square, so its shape does not show a transpose
    assert 0 < (found[key] - original[key]).norm() < 0.15 * original[key].norm()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bnb-nf4", {"target_modules": "all-linear"}),
        ("gptq-actorder", {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
        ("mxfp4", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
    ],
)
def test_an_adapter_merges_into_the_decoded_weights(convert, tmp_path, name, settings):
    base, ids = FIXTURES / name, load_file(FIXTURES / name / "expected.safetensors")["input_ids"]
    decoded = multimodal.load_text(convert(base, "hf", dtype="f32", check="none").artifact)
    trained = multimodal.adapt(decoded, tmp_path / "lora", **settings)
    report = convert(base, "hf", dtype="f32", adapter=tmp_path / "lora")
    assert report.verdict == "pass" and name in report.rewrites[0].description
    with torch.no_grad():
        assert (multimodal.load_text(report.artifact)(ids).logits - trained(ids).logits).abs().max() < 1e-3
    if name == "bnb-nf4":
        for target in ("nxd", "deepspeed"):
            assert convert(base, target, 2, "f16", 32, adapter=tmp_path / "lora").verdict == "pass"


def test_a_shard_of_only_scales_is_hashed_and_a_change_to_it_is_seen(tmp_path):
    folder = copy_fixture("fp8-block", tmp_path)
    tensors = {key: tensor.clone() for key, tensor in read_weights(folder).items()}
    (folder / "model.safetensors").unlink()
    shard_of = {key: "scales.safetensors" if "scale" in key else "codes.safetensors" for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    def save(name):
        save_file({key: tensor for key, tensor in tensors.items() if shard_of[key] == name}, folder / name)

    save("codes.safetensors")
    save("scales.safetensors")
    report = llmconv.to_hf(folder, tmp_path / "out")
    assert set(shard_of.values()) <= report.source.sha256.keys()
    assert llmconv.to_hf(folder, tmp_path / "out").up_to_date
    tensors[f"{DOWN}.weight_scale_inv"] *= 2
    save("scales.safetensors")
    with pytest.raises(llmconv.InputError, match=r"scales\.safetensors"):
        llmconv.to_hf(folder, tmp_path / "out")
    assert "tensor-differs" in codes(check_again(tmp_path / "out"), "error")


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """A byte-level model that has learned which bytes follow each other in the prose probe."""
    from importlib import resources

    folder, tokenizer = tmp_path_factory.mktemp("english") / "source", build_byte_tokenizer()
    text = resources.files("llmconv.validate.probes").joinpath("texts", "prose.txt").read_text("utf-8")
    ids = torch.tensor([tokenizer.encode(text)[:150]])
    model = tiny.build("llama", vocab_size=len(tokenizer)).requires_grad_()
    optimizer = torch.optim.Adam(model.model.layers.parameters(), 3e-3)
    for _ in range(15):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("target", ("hf", "nxd"))
def test_a_source_that_decodes_to_noise_gets_a_warning(convert, english, tmp_path, target):
    quantized, _ = save_as_fp8(english, tmp_path)
    assert "source-predicts-chance" not in codes(convert(quantized, target))
    fp8 = torch.float8_e4m3fn
    edit(quantized, lambda t: t.update({k: t[k].view(torch.uint8).flip(0).view(fp8) for k in t if t[k].dtype == fp8}))
    assert codes(convert(quantized, target), "warning") >= {"source-predicts-chance"}
    for path in quantized.glob("tokenizer*"):
        path.unlink()
    assert "source-predicts-chance" not in codes(convert(quantized, target))


def test_a_folder_that_another_tool_dequantized(convert, tmp_path):
    """The libraries round to the scales' dtype, even when they are asked for fp32."""
    artifact = convert(FIXTURES / "ct-w4a16", "hf", dtype="f32", check="none").artifact
    folder = shutil.copytree(artifact, tmp_path / "other", ignore=shutil.ignore_patterns("llmconv*"))
    edit(folder, lambda tensors: tensors.update({key: each.bfloat16().float() for key, each in tensors.items()}))
    assert "tensor-differs" not in codes(report := llmconv.check(folder, FIXTURES / "ct-w4a16"))
    assert report.verdict == "pass"
    edit(folder, lambda tensors: tensors[f"{DOWN}.weight"].mul_(1.02))
    assert "tensor-differs" in codes(llmconv.check(folder, FIXTURES / "ct-w4a16"), "error")
