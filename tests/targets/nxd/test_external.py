"""`validate` on folders that AWS's own sharder wrote."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

import llmconv
from tests.converting import GOLDEN, codes, messages
from tests.targets.nxd.models import source_of


@pytest.fixture
def check(tmp_path):
    def run(name, folder=None, source=None, **options):
        return llmconv.check(
            folder or GOLDEN / "nxd" / name, source or source_of(name, tmp_path), check="emulator", **options
        )

    return run


def with_settings(name, tmp_path, **changes):
    folder = shutil.copytree(GOLDEN / "nxd" / name, tmp_path / "copy")
    config = json.loads((folder / "neuron_config.json").read_text())
    config["neuron_config"] |= changes
    (folder / "neuron_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", ["aws_mistral", "aws_qwen3_moe"])
def test_a_right_folder_passes(name, check):
    report = check(name)
    assert report.verdict == "pass", messages(report)
    assert (report.options.degree, report.options.dtype, report.options.max_length) == (2, "bf16", 24)
    assert "'skip_sharding': True" in report.load_lines


@pytest.mark.parametrize(
    ("name", "stage", "words"),
    [
        ("aws_qwen2_yarn", "attention", "NeuronQwen2ForCausalLM.*RoPE scaling"),
        ("aws_mixtral_window", "attention", "NeuronMixtralForCausalLM.*sliding window"),
        ("aws_odd_vocabulary", "head", r"vocabulary.*masks.*\b1\b"),
    ],
)
def test_a_wrong_folder_fails_with_its_cause(name, stage, words, check):
    report = check(name)
    assert (report.verdict, report.first_fault.stage) == ("fail", stage)
    errors = [finding.message for finding in report.findings if finding.code in ("class-ignores", "masked-tokens")]
    assert any(re.search(words, message) for message in errors), messages(report)


def test_an_ignored_window_does_no_harm_to_sequences_inside_it(check):
    assert check("aws_mixtral_window", max_tokens=7).verdict == "pass"


def test_an_odd_vocabulary_is_right_only_while_the_device_samples(check):
    report = check("aws_odd_vocabulary_sampled_on_device")
    assert (report.verdict, codes(report, "warning")) == ("warn", {"masked-tokens"})
    assert "on_device_sampling_config" in report.load_lines


def test_rank_files_that_the_library_would_skip(check, tmp_path):
    report = check("aws_mistral", with_settings("aws_mistral", tmp_path, save_sharded_checkpoint=False))
    assert codes(report, "warning") == {"ranks-unused"}


def test_a_rank_file_in_another_dtype(check, tmp_path):
    path = with_settings("aws_mistral", tmp_path) / "weights/tp1_sharded_checkpoint.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"norm.weight": tensors["norm.weight"].float()}, path.with_name("new"))
    path.with_name("new").replace(path)
    assert "wrong-dtype" in codes(check("aws_mistral", path.parents[1]), "error")


def test_another_layout_is_not_called_wrong(check, tmp_path):
    with pytest.raises(llmconv.InputError, match="fused_qkv") as caught:
        check("aws_mistral", with_settings("aws_mistral", tmp_path, fused_qkv=True))
    assert caught.value.code == "cannot-check"


def test_a_tp_size_that_the_files_do_not_have(check):
    with pytest.raises(llmconv.InputError, match=r"tp_degree 2\b.*--tp"):
        check("aws_mistral", tp=4)


@pytest.mark.parametrize("settings", [{"tp_degree": "two"}, {"torch_dtype": "float8_e5m2"}, {"tp_degree": 10**9}])
def test_settings_that_make_no_sense(settings, check, tmp_path):
    report = check("aws_mistral", with_settings("aws_mistral", tmp_path, **settings))
    assert codes(report, "error") == {"unloadable"}


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma"])
def test_the_wrong_source(family, check, tiny_source):
    assert check("aws_mistral", source=tiny_source(family)).verdict == "fail"


def test_llmconv_s_own_rewrites_are_replayed_without_a_manifest(check, convert, tiny_source, tmp_path):
    source = tiny_source("granite", vocab_size=1025)
    folder = shutil.copytree(convert(source, "nxd", 2, "f32", 16, "none").artifact, tmp_path / "copy")
    (folder / "llmconv.json").unlink()
    report = check(None, folder, source)
    assert report.verdict == "pass", messages(report)


@pytest.mark.parametrize(("right", "wrong"), [("gelu_pytorch_tanh", "gelu"), ("gelu", "gelu_pytorch_tanh")])
def test_the_wrong_form_of_gelu_is_no_allowed_approximation(right, wrong, check, convert, tiny_source, tmp_path):
    source = tiny_source("llama", hidden_act=right)
    folder = shutil.copytree(convert(source, "nxd").artifact, tmp_path / "external")
    (folder / "llmconv.json").unlink()
    assert check(None, folder, source).verdict != "fail"
    for path in (folder / "config.json", folder / "neuron_config.json"):
        path.write_text(path.read_text().replace(f'"{right}"', f'"{wrong}"'))
    assert "setting-differs" in codes(check(None, folder, source))
