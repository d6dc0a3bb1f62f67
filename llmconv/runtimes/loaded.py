"""Loads an artifact for inference."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from llmconv.errors import InputError, UnsupportedError
from llmconv.options import Options
from llmconv.policies.spec import Spec
from llmconv.release.manifest import read_manifest
from llmconv.runtimes.deepspeed import installation
from llmconv.runtimes.deepspeed.engine import KernelEngine
from llmconv.runtimes.deepspeed.files import DeepSpeedFiles
from llmconv.runtimes.deepspeed.group import join
from llmconv.runtimes.emulation import EmulatorEngine
from llmconv.runtimes.interface import Engine
from llmconv.runtimes.neuron.files import read_settings
from llmconv.runtimes.neuron.recipe import recipe_for

if TYPE_CHECKING:
    from llmconv.runtimes.generation import LoadedModel


def load(artifact: str | os.PathLike[str], *, backend: Literal["deepspeed", "emulator"] | None = None) -> "LoadedModel":
    """A model with transformers' `forward` and `generate`, from an artifact's folder.

    By default it runs on DeepSpeed's CUDA kernels, and each of the artifact's ranks makes this call.
    `backend="emulator"` runs an artifact of either target in one process, with no GPU.
    """
    from llmconv.runtimes.generation import LoadedModel, read_generation_config

    if backend not in (None, "deepspeed", "emulator"):
        raise InputError("bad-option", f"{backend!r} is not a backend. Use 'deepspeed' or 'emulator'.")
    folder = Path(artifact)
    manifest = read_manifest(folder)
    options, defaults = manifest.options, read_generation_config(folder)
    if manifest.verdict == "fail":
        warnings.warn(f"{folder} failed its last check against its source. Convert it again.", stacklevel=2)
    if backend == "emulator":
        emulator = EmulatorEngine(folder, options)
        padding = options.target != "neuron" or recipe_for(*read_settings(folder), options).left_padding
        return LoadedModel(CpuBackend(emulator, emulator.spec, padding), options, defaults)
    require_kernels(folder, options, "backend='emulator'")
    engine = KernelEngine(DeepSpeedFiles(folder, options), options, join(options.degree))
    return LoadedModel(engine, options, defaults)


def require_kernels(folder: Path, options: Options, emulator_option: str) -> None:
    if options.target != "deepspeed":
        raise UnsupportedError(
            "neuron-artifact",
            f"{folder} is a Neuron artifact. To serve it, use the lines in {folder / 'README.md'}. "
            f"To try it here, use {emulator_option}.",
        )
    installation.require(f"To run the artifact without the kernels, use {emulator_option}.")


class CpuBackend:
    """An engine that is driven from one process, with tensors on the CPU."""

    def __init__(self, engine: Engine, spec: Spec, padding: bool = False) -> None:
        self._padding = padding
        self._engine, self.spec, self.device = engine, spec, torch.device("cpu")

    def start(self, length: int) -> None:
        self._engine.start()

    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        if not self._padding and not mask.all():
            message = "transformers-neuronx ignores padding for this artifact, as its README says. Pass unpadded rows."
            raise UnsupportedError("padding-ignored", message)
        return self._engine.step(ids.cpu(), mask.cpu(), last_only)

    def agree(self, tensor: Tensor) -> Tensor:
        return tensor
