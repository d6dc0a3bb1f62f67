import shutil

import pytest

from tests.adapters.peft_models import adapt


@pytest.fixture(scope="session")
def base(tiny_source):
    return tiny_source("llama")


@pytest.fixture(scope="session")
def saved_lora(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "lora"
    adapt(base, folder, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"])
    return folder


@pytest.fixture
def lora(saved_lora, tmp_path):
    """An adapter of `base` that a test may change."""
    return shutil.copytree(saved_lora, tmp_path / "lora")
