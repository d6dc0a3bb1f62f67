"""Which checks this machine can run, and how to get the rest."""

from importlib.metadata import version
from pathlib import Path

from llmconv.runtimes.deepspeed.installation import diagnose
from llmconv.runtimes.neuron.library import NeuronLibrary
from llmconv.validate.levels import check_device


def examine(neuron_python: Path | None) -> list[tuple[str, bool, str]]:
    """For each ability: its name, whether it is there, and the detail or the fix."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return [
        ("emulator", True, f"on the {'GPU' if check_device().type == 'cuda' else 'CPU'}, with {versions}"),
        *((f"neuron {what}", there, detail) for what, there, detail in NeuronLibrary(neuron_python).diagnose()),
        *((f"deepspeed {what}", there, detail) for what, there, detail in diagnose()),
    ]
