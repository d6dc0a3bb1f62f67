"""Inert stand-ins for the Neuron SDK and for AWS's clients, so that the library's model code imports anywhere."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, Callable
from unittest.mock import MagicMock

import torch

SDK = ("torch_xla", "torch_neuronx", "libneuronxla", "neuronxcc", "nki", "nkilib")
CLIENTS = ("boto3", "botocore", "s3transfer", "awscrt", "mypy_boto3_s3", "tenacity")


def _layer_marker(graph_builder: Any) -> Callable[..., Any]:
    """On the CPU the only custom graph calls mark where a layer starts and ends, and give their inputs back."""
    return lambda *tensors: tensors[0] if len(tensors) == 1 else tensors


# The names whose values the library acts on, whichever module it takes them from.
MEANINGFUL = {
    "__version__": "2.9.0",
    "get_platform_target": lambda *arguments: "trn1",
    "xla_hlo_call": _layer_marker,
    "BlockShardStrategy": SimpleNamespace(HI_LO="HI_LO", PING_PONG="PING_PONG"),  # saved in a config with experts
}


class _Inert(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in SDK + CLIENTS else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return MagicMock(name=spec.name, __spec__=spec, __path__=[], **MEANINGFUL)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    """Takes the place of those packages, installed or not. Call this before the library is imported."""
    if any(isinstance(finder, _Inert) for finder in sys.meta_path):
        return
    for name in [name for name in os.environ if name.startswith(("NEURON", "NXD"))]:
        del os.environ[name]
    os.environ.update(USE_TORCH_XLA="0", USE_TF="0", USE_FLAX="0")
    importlib.import_module("transformers.modeling_utils")  # first, or it would take a stand-in for the real thing
    sys.meta_path.insert(0, _Inert())
    vars(torch.classes.neuron).update(SPMDModel=object, LayoutTransformation=object)
