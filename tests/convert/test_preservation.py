"""What a conversion keeps: the dtype, the QKV bias and local attention."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llmconv
from tests import tiny
from tests.converting import codes, configure, edit

TARGETS = ["neuron", "deepspeed"]


def stored(report):
    """Returns every tensor of an artifact, or of its rank 0, read the way that the runtime's loader reads it."""
    folder = Path(report.artifact)
    if report.options.target == "deepspeed":
        paths = [folder / "non-tp.pt", *folder.glob("tp_00_*.pt")]
        return {key: tensor for path in paths for key, tensor in torch.load(path, weights_only=True).items()}
    names = json.loads((folder / "pytorch_model.bin/key_to_filename.json").read_text())
    return {key: torch.load(folder / "pytorch_model.bin" / name, weights_only=True) for key, name in names.items()}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_stored_dtype_is_kept_whatever_the_config_claims(target, dtype, convert, tmp_path):
    source = configure(tiny.save(tmp_path / "source", "gpt2", dtype), dtype="float64")
    edit(source, lambda tensors: tensors.update({"transformer.h.0.attn.masked_bias": torch.tensor(-1e4).double()}))
    assert {tensor.dtype for tensor in stored(convert(source, target, check="none")).values()} == {dtype}


@pytest.mark.parametrize("spelling", ["f16", "FP16", "float16", "Half", torch.float16])
def test_on_neuron_only_the_linear_layers_take_the_dtype_asked_for(spelling, tiny_source, convert):
    tensors = stored(convert(tiny_source("gpt2"), "neuron", dtype=spelling, check="none"))
    for key, tensor in tensors.items():
        embedding_or_norm = any(part in key for part in ("wte", "wpe", ".ln_"))
        assert tensor.dtype == (torch.float32 if embedding_or_norm else torch.float16), key


def test_a_cast_that_deepspeed_forces_on_norms_is_reported(convert, tmp_path):
    source = tiny.save(tmp_path / "source", "gpt2", torch.float16)
    assert "forced-cast" not in codes(convert(source, "deepspeed", check="none"))
    edit(source, lambda tensors: tensors.update({key: t.float() for key, t in tensors.items() if ".ln_" in key}))
    report = convert(source, "deepspeed", check="none")
    (note,) = (finding for finding in report.findings if finding.code == "forced-cast")
    assert report.options.dtype in note.message


def test_matrices_that_disagree_leave_the_choice_to_the_user(convert, tmp_path):
    key = "transformer.h.1.mlp.c_fc.weight"
    source = edit(tiny.save(tmp_path / "source", "gpt2"), lambda tensors: tensors.update({key: tensors[key].half()}))
    with pytest.raises(llmconv.InputError, match=f"{key}.*--amp"):
        convert(source, "neuron")
    assert convert(source, "neuron", dtype="f16").verdict == "pass"


@pytest.mark.parametrize("target", TARGETS)
def test_a_cast_that_overflows_is_an_error(target, convert, tmp_path):
    key = "transformer.h.1.mlp.c_fc.weight"
    source = edit(tiny.save(tmp_path / "source", "gpt2"), lambda tensors: tensors[key][0, 0].fill_(7e4))
    with pytest.raises(llmconv.UnsupportedError, match=f"{key}.*bf16"):
        convert(source, target, dtype="f16", check="none")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("family", tiny.DEEPSPEED_FAMILIES)
def test_on_deepspeed_the_qkv_bias_is_there_exactly_where_the_source_has_one(family, tiny_source, convert):
    expected = family in ("gpt2", "gpt_neox", "opt", "bloom", "qwen2", "gpt_bigcode", "starcoder2", "phi")
    tensors = stored(convert(tiny_source(family), "deepspeed", 2, check="none"))
    assert sum(key.endswith("attn_qkvb") for key in tensors) == 2 * expected


def test_the_qkv_bias_is_carried_exactly(tiny_source, convert):
    source = load_file(tiny_source("opt") / "model.safetensors")
    biases = [source[f"model.decoder.layers.1.self_attn.{part}_proj.bias"] for part in "qkv"]
    on_neuron = stored(convert(tiny_source("opt"), "neuron", 2, check="none"))
    assert torch.equal(on_neuron["model.decoder.layers.1.self_attn.k_proj.bias"], biases[1])
    on_rank_0 = stored(convert(tiny_source("opt"), "deepspeed", 2, check="none"))
    assert torch.equal(on_rank_0["model.decoder.layers.1.attention.attn_qkvb"], torch.cat([b[:32] for b in biases]))


@pytest.mark.parametrize(
    ("family", "key"),
    [("gpt_neo", "transformer.h.0.attn.c_attn.bias"), ("gptj", "gpt_neox.layers.0.attention.query_key_value.bias")],
)
def test_a_class_that_demands_a_qkv_bias_gets_zeros_and_the_report_says_so(family, key, tiny_source, convert):
    report = convert(tiny_source(family), "neuron", check="none")
    assert not stored(report)[key].any()
    assert "fill-slots" in [rewrite.name for rewrite in report.rewrites]


def test_on_neuron_gpt_neo_stops_at_its_window(tiny_source, convert):
    report = convert(tiny_source("gpt_neo"), "neuron", check="none")
    assert report.options.max_length == len(stored(report)["transformer.wpe.weight"]) == 40
    with pytest.raises(llmconv.UnsupportedError, match=r"window.*\b40\b.*llmconv deepspeed"):
        convert(tiny_source("gpt_neo"), "neuron", length=41)


def causal_mask(window):
    return torch.ones(1, 1, 160, 160).tril().triu(1 - window).bool()


def test_windows_come_from_the_config_and_not_from_wider_stored_masks(convert, tmp_path):
    masks = {f"transformer.h.{index}.attn.attention.bias": causal_mask(160) for index in range(2)}
    report = convert(edit(tiny.save(tmp_path / "source", "gpt_neo"), lambda t: t.update(masks)), "deepspeed", 2)
    config = json.loads((Path(report.artifact) / "config.json").read_text())
    assert (report.verdict, config["attention_layers"], config["window_size"]) == ("pass", ["global", "local"], 40)


def test_a_stored_mask_narrower_than_the_config_is_refused(convert, tmp_path):
    masks = {"transformer.h.0.attn.bias": causal_mask(160), "transformer.h.1.attn.bias": causal_mask(40)}
    with pytest.raises(llmconv.InputError, match=r"h\.1\.attn\.bias.*\b40\b.*GPT-Neo") as raised:
        convert(edit(tiny.save(tmp_path / "source", "gpt2"), lambda t: t.update(masks)), "neuron")
    assert raised.value.code == "narrow-mask"


def test_the_two_approximations_are_reported_with_their_cost(tiny_source, convert):
    source = tiny_source("gpt2", activation_function="gelu", layer_norm_epsilon=1e-6)
    for target, replaces_epsilon in (("neuron", True), ("deepspeed", False)):
        (message,) = (each.message for each in convert(source, target).findings if each.code == "approximation")
        assert "GELU" in message and "KL" in message
        assert ("epsilon" in message) == replaces_epsilon


@pytest.mark.parametrize(
    "activation", ["gelu", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"]
)
def test_deepspeed_computes_exact_gelu_in_a_gated_mlp(tiny_source, convert, activation):
    report = convert(tiny_source("llama", hidden_act=activation), "deepspeed")
    notes = [each.message for each in report.findings if each.code == "approximation"]
    assert report.verdict == "pass"
    assert ["uses exact GELU" in note for note in notes] == ([] if activation == "gelu" else [True])


def test_rope_is_written_in_the_spelling_that_transformers_4_reads(tiny_source, convert):
    source = tiny_source("llama", rope_theta=5e5)
    assert "rope_parameters" in (source / "config.json").read_text()
    for target in TARGETS:
        config = json.loads((Path(convert(source, target, check="none").artifact) / "config.json").read_text())
        assert config["rope_theta"] == 5e5 and "rope_parameters" not in config


@pytest.mark.parametrize(
    ("target", "options"), [("neuron", {}), ("neuron", {"format": "safetensors"}), ("deepspeed", {})]
)
def test_the_same_source_and_options_give_the_same_bytes(target, options, tiny_source, convert):
    def digests(report):
        files = json.loads((Path(report.artifact) / "llmconv.json").read_text())["files"]
        return {name: entry for name, entry in files.items() if name not in ("README.md", "llmconv-report.html")}

    reports = [convert(tiny_source("gptj"), target, 2, "f16", 32, **options) for _ in range(2)]
    assert reports[0].verdict == "pass"
    assert digests(reports[0]) == digests(reports[1])
