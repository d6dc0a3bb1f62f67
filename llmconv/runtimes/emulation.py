"""Opens the emulator for an artifact, and runs it as a whole model."""

from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from llmconv.options import Options
from llmconv.runtimes.attention import Step, positions_of
from llmconv.runtimes.deepspeed.emulator import DeepSpeedEmulator
from llmconv.runtimes.deepspeed.files import DeepSpeedFiles
from llmconv.runtimes.emulator import Emulator, LayerState
from llmconv.runtimes.neuron.emulator import NeuronEmulator
from llmconv.runtimes.neuron.files import NeuronFiles

CPU = torch.device("cpu")


def open_emulator(folder: Path, options: Options, device: torch.device = CPU) -> Emulator:
    if options.target == "neuron":
        return NeuronEmulator(NeuronFiles(folder, options), device)
    return DeepSpeedEmulator(DeepSpeedFiles(folder, options), device)


class EmulatorEngine:
    """An `Engine` on the CPU. A model that would fill half the free memory in f32 is read anew at each step."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.emulator = open_emulator(folder, options)
        self.spec = self.emulator.spec
        self._ends = self.emulator.load_ends("embedding") | self.emulator.load_ends("head")
        self._layers: list[Any] = []
        if 4 * self.spec.parameters() < psutil.virtual_memory().available / 2:
            self._layers = [self.emulator.load_layer(index) for index in range(self.spec.layers)]
            self._ends["head.weight"] = self._ends["head.weight"].float()
        self.start()

    def start(self) -> None:
        self._states = [LayerState() for _ in range(self.spec.layers)]
        self._prompt_length = 0

    @torch.no_grad()
    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        self._prompt_length = self._prompt_length or ids.shape[1]
        step = Step(mask.bool(), mask.shape[1] - ids.shape[1], self._prompt_length)
        emulator, math = self.emulator, self.emulator.arithmetic()
        hidden = emulator.embed(self._ends, ids, positions_of(mask)[:, step.start :], math)
        for index, state in enumerate(self._states):
            weights = self._layers[index] if self._layers else emulator.load_layer(index)
            hidden = emulator.layer(weights, index, hidden, step, math, state).output
        return emulator.logits(self._ends, hidden[:, -1:] if last_only else hidden, math)
