"""Hands each request to the survey or to the session, and says who is to blame for a failure."""

from __future__ import annotations

import os
import traceback
from typing import Any, Callable

from .faults import Inconclusive, MalformedGraph
from .survey import survey

MACHINE_PACKAGES = {"libneuronxla", "neuronxcc", "subprocess", "torch_neuronx", "torch_xla"}


class Actions:
    """What `processes/worker.py` calls."""

    def __init__(self, advance: Callable[[int], None]) -> None:
        self.advance = advance
        self.session: Any = None

    def perform(self, action: str, **arguments: Any) -> dict[str, Any] | None:
        if action == "survey":
            return survey()
        if self.session is None:
            # torch would otherwise import the real Neuron packages before the stand-ins are in place.
            if action == "interpret":
                os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
            from .session import Session

            self.session = Session(self.advance)
        return getattr(self.session, action)(**arguments)

    def failure(self, error: Exception) -> tuple[str, bool]:
        cause = str(error) if isinstance(error, Inconclusive) else f"{type(error).__name__}: {error}"
        return cause, self.session is not None and blames_artifact(error, self.session.interpreted)


def blames_artifact(error: Exception, interpreted: bool) -> bool:
    """Whether the library turned the files down, as against a fault of this machine, the SDK or the worker."""
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if any(module.partition(".")[0] in MACHINE_PACKAGES for module in modules):
        return False
    if isinstance(error, RuntimeError):
        # torch reports a tensor of the wrong size this way. So do its allocator and the Neuron runtime their troubles.
        return interpreted and "allocate" not in str(error)
    return isinstance(error, (MalformedGraph, AssertionError, LookupError, ValueError, FileNotFoundError))
