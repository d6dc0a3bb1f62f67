"""Runs an emulator as a whole model."""

from typing import Any

import psutil
import torch
from torch import Tensor

from llmconv.emulation.attention import Step, positions_of
from llmconv.emulation.emulator import Emulator, LayerState


class EmulatorEngine:
    """An `Engine` on the CPU. A model that would fill half the free memory in f32 is read anew at each step."""

    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        self.spec = self.emulator.spec
        self._non_layer = self.emulator.load_non_layer("embedding") | self.emulator.load_non_layer("head")
        self._layers: list[Any] = []
        if 4 * self.spec.parameters() < psutil.virtual_memory().available / 2:
            self._layers = [self.emulator.load_layer(index) for index in range(self.spec.layers)]
            self._non_layer["head.weight"] = self._non_layer["head.weight"].float()
        self.start()

    def start(self) -> None:
        self._states = [LayerState() for _ in range(self.spec.layers)]
        self._prompt_length = 0

    @torch.no_grad()
    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        self._prompt_length = self._prompt_length or ids.shape[1]
        step = Step(mask.bool(), mask.shape[1] - ids.shape[1], self._prompt_length)
        emulator, arithmetic = self.emulator, self.emulator.arithmetic()
        hidden = emulator.embed(self._non_layer, ids, positions_of(mask)[:, step.start :], arithmetic)
        for index, state in enumerate(self._states):
            weights = self._layers[index] if self._layers else emulator.load_layer(index)
            hidden = emulator.layer(weights, index, hidden, step, arithmetic, state).output
        return emulator.logits(self._non_layer, hidden[:, -1:] if last_only else hidden, arithmetic)
