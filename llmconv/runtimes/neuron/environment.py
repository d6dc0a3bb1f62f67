"""What the Neuron environment and this machine have, and how to get what they lack."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from llmconv.errors import MachineError
from llmconv.runtimes.neuron.connection import Connection
from llmconv.runtimes.neuron.instances import CORES_PER_CHIP
from llmconv.runtimes.neuron.recipe import OLDEST_TRANSFORMERS, TOO_NEW_TRANSFORMERS, transformers_range

DEVICES = Path("/dev")
PRODUCT_NAME = Path("/sys/devices/virtual/dmi/id/product_name")  # on EC2, the instance type
SURVEY_PATIENCE = 60

_SETUP = "docs/neuron.md has the set-up."
_SOURCES = "from AWS's Neuron package index or from the aws-neuron/transformers-neuronx repository"


@dataclass(frozen=True)
class Environment:
    python: Path | None
    versions: dict[str, str]  # of the packages that are there
    fault: str | None  # why the library cannot run at all

    def compiler_fault(self) -> str | None:
        missing = [name for name in ("neuronx-cc", "libneuronxla", "torch-neuronx") if name not in self.versions]
        if self.fault or not missing:
            return self.fault
        return (
            f"The Neuron compiler is not complete in {self.python}: install {', '.join(missing)} there, "
            f"from AWS's Neuron package index. {_SETUP}"
        )

    def device_fault(self) -> str | None:
        if local_cores():
            return self.compiler_fault()
        return self.fault or (
            "This machine has no Neuron device. Use an Inf2 or Trn1 instance with the aws-neuronx-dkms driver, "
            "and in a container pass /dev/neuron* through."
        )


def local_cores() -> int:
    return CORES_PER_CHIP * len(list(DEVICES.glob("neuron[0-9]*")))


def local_instance() -> str:
    try:
        return PRODUCT_NAME.read_text().strip()
    except OSError:
        return "unknown"


def survey(python: Path | None) -> Environment:
    """Look into the environment, importing nothing from it."""
    if python is None:
        fix = f"Set LLMCONV_NEURON_PYTHON, or --neuron-python, to a Python that has transformers-neuronx. {_SETUP}"
        return Environment(None, {}, f"No Neuron environment is named. {fix}")
    try:
        with Connection(python) as worker:
            found = worker.ask("survey", SURVEY_PATIENCE)
    except MachineError as error:
        return Environment(python, {}, error.message)
    return Environment(python, found["versions"], _library_fault(python, found["versions"], found["placeholder"]))


def _library_fault(python: Path, versions: dict[str, str], placeholder: bool) -> str | None:
    if placeholder:
        return (
            f"The transformers-neuronx in {python} is PyPI's empty placeholder. "
            f"Uninstall it, and install the library {_SOURCES}. {_SETUP}"
        )
    if "transformers-neuronx" not in versions:
        return f"{python} has no transformers-neuronx. Install it {_SOURCES}, not from PyPI. {_SETUP}"
    if missing := [name for name in ("torch", "numpy", "safetensors", "transformers") if name not in versions]:
        return f"transformers-neuronx needs {', '.join(missing)}. Run: {_pin(python)} torch safetensors"
    return transformers_fault(python, versions)


def transformers_fault(
    python: Path | None, versions: dict[str, str], oldest: tuple[int, int] = OLDEST_TRANSFORMERS
) -> str | None:
    release = tuple(int(part) for part in re.findall(r"\d+", versions["transformers"])[:2])
    if oldest <= release < TOO_NEW_TRANSFORMERS:
        return None
    age = "old" if release < oldest else "new"
    reader = "transformers-neuronx" if oldest == OLDEST_TRANSFORMERS else "this model's config"
    return f"transformers {versions['transformers']} is too {age} for {reader}. Run: {_pin(python, oldest)}"


def _pin(python: Path | None, oldest: tuple[int, int] = OLDEST_TRANSFORMERS) -> str:
    return shlex.join([str(python), "-m", "pip", "install", transformers_range(oldest)])
