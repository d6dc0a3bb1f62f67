"""NxD Inference as a target."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.policies.binding import Source
from llmconv.policies.spec import Spec
from llmconv.targets.base import CPU, Fit, Foreign, Target
from llmconv.targets.nxd import limits
from llmconv.targets.nxd.config import NEURON_CONFIG
from llmconv.targets.nxd.costs import core_bytes, sizing
from llmconv.targets.nxd.emulator import NxdEmulator
from llmconv.targets.nxd.files import NxdFiles
from llmconv.targets.nxd.foreign import describe_foreign
from llmconv.targets.nxd.layout import WEIGHTS
from llmconv.targets.nxd.options import NxdOptions
from llmconv.targets.nxd.plan import plan_nxd
from llmconv.targets.nxd.runtime import NxdLibrary
from llmconv.targets.runtime import Machine


class NxdTarget(Target[NxdOptions]):
    Options = NxdOptions
    features = limits.FEATURES

    def fit(self, model_type: str, spec: Spec, options: NxdOptions) -> Fit:
        model_class = limits.choose_class(spec)
        longest, obstacle = limits.longest(model_class, spec), partial(limits.degree_obstacle, model_class, spec)
        windowed = f"{model_class.name} does not compute this model's attention windows, and the smallest is"
        return Fit(
            degrees=[degree for degree in limits.DEGREES if not obstacle(degree)],
            degree_obstacle=obstacle,
            max_length=longest,
            length_cause=spec.length_cause if longest == spec.max_positions else windowed,
            bytes_per_rank=partial(core_bytes, spec),
            runtime_class=model_class.name,
        )

    def plan(self, source: Source, options: NxdOptions, repairs: Repairs) -> Plan:
        return plan_nxd(source, options, repairs)

    def open(self, folder: Path, options: NxdOptions, device: torch.device = CPU) -> NxdEmulator:
        return NxdEmulator(NxdFiles(folder, options), device)

    def runtime(self, machine: Machine) -> NxdLibrary:
        return NxdLibrary(machine.python(self.name))

    def choose_degree(self, spec: Spec, fit: Fit, options: NxdOptions, asked: int | None) -> int:
        if options.instance is None:
            return options.degree
        return sizing(spec, options, fit.allows).degree_on(options.instance, asked)

    def instances(self, spec: Spec, fit: Fit, options: NxdOptions) -> dict[str, int]:
        return sizing(spec, options, fit.allows).recommended()

    def recognises(self, folder: Path) -> bool:
        return (folder / NEURON_CONFIG).is_file() and (folder / WEIGHTS).is_dir()

    def foreign(self, folder: Path, source: Source, given: Mapping[str, Any]) -> Foreign:
        return describe_foreign(folder, source, given)


TARGET = NxdTarget()
