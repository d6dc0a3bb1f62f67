"""An artifact as lazy data: what would be written, and why."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from llmconv.dtypes import short_name
from llmconv.errors import UnsupportedError
from llmconv.options import Options
from llmconv.policies.model import Lazy
from llmconv.policies.spec import Spec
from llmconv.report import Finding, Place, Rewrite
from llmconv.runtimes.files import Name
from llmconv.source.tensors import all_finite


@dataclass(frozen=True)
class Output:
    name: Name
    place: Place
    value: Lazy
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return prod(self.value.shape) * self.dtype.itemsize

    def load(self) -> Tensor:
        """Contiguous, and alone in its storage, since torch.save writes all of a tensor's storage."""
        tensor = self.value.load(self.dtype)
        narrowed = self.value.computed or torch.finfo(tensor.dtype).max > torch.finfo(self.dtype).max
        whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        if tensor.dtype != self.dtype or not whole:
            tensor = torch.empty(tensor.shape, dtype=self.dtype).copy_(tensor)
        if narrowed and not all_finite(tensor):
            raise UnsupportedError(
                "cast-overflow",
                f"{self.value.origin} gives values too large for {short_name(self.dtype)} in {self.name}. "
                f"Convert to {'bf16 or f32' if self.dtype == torch.float16 else 'f32'} instead.",
            )
        return tensor


@dataclass(frozen=True)
class WeightFile:
    path: str
    kind: Literal["tensor", "state-dict", "safetensors"]
    outputs: list[Output]

    @property
    def size(self) -> int:
        return sum({id(output.value): output.size for output in self.outputs}.values())


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    spec: Spec  # the source's, after the rewrites: what the runtime has to compute
    runtime_class: str
    rewrites: list[Rewrite]
    findings: list[Finding]
    weights: list[WeightFile]
    documents: dict[str, Any]  # JSON files, by path
    limits: list[str]
    load_lines: Callable[[str], str]  # from the artifact's folder

    def outputs(self) -> Iterator[Output]:
        return (output for file in self.weights for output in file.outputs)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.weights)
