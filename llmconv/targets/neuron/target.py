"""transformers-neuronx as a target."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.emulation.files import CONFIG
from llmconv.policies.binding import Source
from llmconv.policies.spec import Spec
from llmconv.targets.base import CPU, Fit, Foreign, Target
from llmconv.targets.neuron import limits
from llmconv.targets.neuron.emulator import NeuronEmulator
from llmconv.targets.neuron.files import PRECEDENCE, NeuronFiles
from llmconv.targets.neuron.foreign import describe_foreign
from llmconv.targets.neuron.instances import core_bytes, sizing
from llmconv.targets.neuron.options import NeuronOptions
from llmconv.targets.neuron.plan import plan_neuron
from llmconv.targets.neuron.runtime import NeuronLibrary
from llmconv.targets.runtime import Machine


class NeuronTarget(Target[NeuronOptions]):
    Options = NeuronOptions
    features = limits.FEATURES

    def fit(self, model_type: str, spec: Spec, options: NeuronOptions) -> Fit:
        model_class = limits.choose_class(model_type, spec, options.keep_architecture)
        longest, obstacle = limits.longest(model_class, spec), partial(limits.degree_obstacle, model_class, spec)
        windowed = f"{model_class.name} has no local attention, and this model's window is"
        held = limits.class_spec(model_class, spec)
        return Fit(
            degrees=[degree for degree in limits.DEGREES if not obstacle(degree)],
            degree_obstacle=obstacle,
            max_length=longest,
            length_cause=spec.length_cause if longest == spec.max_positions else windowed,
            bytes_per_rank=lambda at: core_bytes(held, at.dtype, at.max_length, at.batch_size, at.degree),
            runtime_class=model_class.name,
        )

    def plan(self, source: Source, options: NeuronOptions, repairs: Repairs) -> Plan:
        return plan_neuron(source, options, repairs)

    def open(self, folder: Path, options: NeuronOptions, device: torch.device = CPU) -> NeuronEmulator:
        return NeuronEmulator(NeuronFiles(folder, options), device)

    def runtime(self, machine: Machine) -> NeuronLibrary:
        return NeuronLibrary(machine.python(self.name))

    def choose_degree(self, spec: Spec, fit: Fit, options: NeuronOptions, asked: int | None) -> int:
        if options.instance is None:
            return options.degree
        return sizing(spec, options, fit.allows).degree_on(options.instance, asked)

    def instances(self, spec: Spec, fit: Fit, options: NeuronOptions) -> dict[str, int]:
        return sizing(spec, options, fit.allows).recommended()

    def recognises(self, folder: Path) -> bool:
        return (folder / CONFIG).exists() and any((folder / name).exists() for name in PRECEDENCE)

    def foreign(self, folder: Path, source: Source, given: Mapping[str, Any]) -> Foreign:
        return describe_foreign(folder, source, given)


TARGET = NeuronTarget()
