"""Chooses the strongest evidence that this machine can give."""

from pathlib import Path

import torch

from llmconv.errors import InputError, MachineError
from llmconv.options import Level, Options
from llmconv.policies.spec import Spec
from llmconv.report import Finding
from llmconv.runtimes.interface import RealRuntime, Run

AUTO_SECONDS = 300
OPERATIONS_PER_SECOND = {"cpu": 5e10, "cuda": 1e13}  # rough; for each thread on a CPU


def check_device() -> torch.device:
    """Where the reference and the emulator run."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def real_runtime(options: Options, neuron_python: Path | None) -> RealRuntime:
    if options.target == "neuron":
        from llmconv.runtimes.neuron.library import NeuronLibrary

        return NeuronLibrary(neuron_python)
    from llmconv.runtimes.deepspeed.device import DeepSpeedDevice

    return DeepSpeedDevice()


def require_level(asked: str, runtime: RealRuntime, spec: Spec, options: Options) -> None:
    """A level that was asked for by name runs, or is an error: never a silent step down."""
    if asked == "graph" and options.target != "neuron":
        raise InputError("bad-option", "--check graph is for Neuron. For DeepSpeed use emulator or device.")
    level: Level = "graph" if asked == "graph" else "device"
    if asked == level and (obstacle := runtime.obstacle(level, spec, options)):
        raise MachineError("level-unavailable", f"--check {level} cannot run here. {obstacle}")


def choose_level(
    asked: str, runtime: RealRuntime, spec: Spec, options: Options, runs: list[Run]
) -> tuple[Level, list[Finding]]:
    levels: tuple[Level, ...] = ("device", "graph") if options.target == "neuron" else ("device",)
    if asked != "auto":
        return next((level for level in levels if level == asked), "emulator"), []
    device = check_device()
    speed = OPERATIONS_PER_SECOND[device.type] * (torch.get_num_threads() if device.type == "cpu" else 1)
    # The source and the emulator must then take the long probes through every layer.
    own_seconds = 4 * spec.parameters() * sum(run.ids.shape[1] for run in runs) / speed
    findings: list[Finding] = []
    for level in levels:
        reason = runtime.obstacle(level, spec, options)
        code = f"{level}-not-run"
        if reason is None:
            seconds = own_seconds + runtime.seconds(level, spec, options, runs)
            if seconds <= AUTO_SECONDS:
                return level, findings
            code = f"{level}-too-slow"
            reason = f"It would take about {seconds / 60:.0f} minutes. Ask for it with --check {level}."
        findings.append(Finding(code=code, severity="info", message=f"The {level} check was passed over. {reason}"))
    return "emulator", findings
