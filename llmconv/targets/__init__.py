"""The runtimes that llmconv converts for. Each is a folder, and only this module imports one.

A target's options are registered at once, since they need no torch. The rest of it is imported on first use.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from llmconv.options import TARGET_OPTIONS, Options

if TYPE_CHECKING:
    from llmconv.targets.base import CheckpointTarget, Target

BUILT_IN = ("nxd", "neuron", "deepspeed", "hf")  # in the order that help and advice list them

_BUILDERS: dict[str, Callable[[], Any]] = {}


def register(options: type[Options], build: Callable[[], "Target | CheckpointTarget"]) -> None:
    """Makes a target known to every command, under the name that its options give."""
    name = options.model_fields["target"].default
    TARGET_OPTIONS[name], _BUILDERS[name] = options, build


def target_named(name: str) -> "Target | CheckpointTarget":
    """The registered target of this name."""
    return _BUILDERS[name]()


def role_targets() -> list["Target"]:
    """The registered targets whose plans start from a policy's roles."""
    return [_BUILDERS[name]() for name, options in TARGET_OPTIONS.items() if not options.standard_folder()]


def checkpoint_targets() -> list["CheckpointTarget"]:
    """The others, which need no policy."""
    return [_BUILDERS[name]() for name, options in TARGET_OPTIONS.items() if options.standard_folder()]


def _built_in(name: str) -> "Target | CheckpointTarget":
    return importlib.import_module(f"{__name__}.{name}.target").TARGET


for _name in BUILT_IN:
    register(importlib.import_module(f"{__name__}.{_name}.options").OPTIONS, partial(_built_in, _name))
