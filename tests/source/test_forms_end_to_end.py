import hashlib
from functools import cache

import pytest

import llmconv
from tests.source import forms

CONVERTERS = {"neuron": llmconv.to_neuron, "deepspeed": llmconv.to_deepspeed, "hf": llmconv.to_hf}


def weight_digests(target, source, output):
    CONVERTERS[target](source, output=output, check="none")
    files = [*output.glob("*.pt"), *output.glob("pytorch_model.bin/*"), *output.glob("*.safetensors")]
    assert files
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


@pytest.fixture(scope="module")
def clean_digests(clean, tmp_path_factory):
    return cache(lambda target, family: weight_digests(target, clean(family), tmp_path_factory.mktemp(target) / "out"))


@pytest.mark.parametrize("target", CONVERTERS)
@pytest.mark.parametrize("name", forms.GOOD)
def test_a_good_form_gives_the_same_weight_files(name, target, copy_of, clean_digests, tmp_path):
    family, form, _ = forms.GOOD[name]
    folder = copy_of(family)
    folder = form(folder) or folder
    assert weight_digests(target, folder, tmp_path / "out") == clean_digests(target, family)
    assert not (folder / "executed").exists()
    assert not list((tmp_path / "out").glob("optimizer*")) and not (tmp_path / "out" / "training_args.bin").exists()
