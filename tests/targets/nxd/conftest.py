from tests.targets.neuron.conftest import chips, fake_sdk, on_path, transformers_version  # noqa: F401
