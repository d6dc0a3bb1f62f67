"""Reads an artifact's files the way that a runtime's loader does."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from llmconv.convert.plan import Name, Plan, QuantizedMatrix
from llmconv.errors import ArtifactError, InputError, UnsupportedError
from llmconv.options import Options
from llmconv.policies import MODEL_TYPES, get_policy
from llmconv.policies.roles import Shape
from llmconv.policies.spec import Spec
from llmconv.report import Finding
from llmconv.source.config.parsing import parse_config
from llmconv.source.weights.tensors import SourceTensor, StoredTensor

CONFIG = "config.json"
Files = TypeVar("Files", bound="ArtifactFiles")


@contextmanager
def as_artifact_error(unless: Collection[str] = ()) -> Iterator[None]:
    """Re-raises an input or unsupported error as `ArtifactError`, except for the error codes in `unless`.

    A problem that is bad input in a source means a broken artifact when it occurs in an artifact's files.
    """
    try:
        yield
    except (InputError, UnsupportedError) as error:
        if error.code in unless:
            raise
        raise ArtifactError("unloadable", f"The artifact cannot be loaded. {error}") from error


def read_artifact_spec(raw_config: dict[str, Any], path: Path) -> Spec:
    """Returns the spec that an artifact's config describes. Raises `ArtifactError` for an unknown `model_type`."""
    model_type = raw_config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise ArtifactError("unloadable", f"{path} has the unknown model_type {model_type!r}. Convert the model again.")
    return get_policy(model_type).describe(parse_config(raw_config, path))


class ArtifactFiles(ABC):
    """Finds and reads an artifact's tensors as one runtime's loader would."""

    spec: Spec  # what the runtime will compute
    largest_fp8_code = 448
    on_read: Callable[[StoredTensor], None] | None = None

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.options = folder, options
        self._overrides: dict[Name, Callable[[], Tensor]] = {}

    @abstractmethod
    def index(self, rank: int | None) -> Mapping[str, SourceTensor]:
        """Returns the tensors in the files of `rank`, or in the files that all ranks share if `rank` is None."""

    def loader_findings(self, plan: Plan, external: bool) -> Iterator[Finding]:
        """Yields loader problems that occur even if every tensor is correct, such as a stale file being loaded."""
        yield from ()

    def overridden(self: Files, overrides: dict[Name, Callable[[], Tensor]]) -> Files:
        """Returns a view in which `overrides` replaces some tensors. The loader's cast is not applied to them."""
        view = copy.copy(self)
        view._overrides = overrides
        return view

    def read(self, name: Name, shape: Shape) -> Tensor:
        """Returns a tensor after the loader's cast. Raises `ArtifactError` if it is missing or has the wrong shape."""
        if name in self._overrides:
            return self._overrides[name]()
        stored = self.index(name.rank).get(name.key)
        if stored is None:
            raise ArtifactError(
                "missing-tensor", f"{self.folder} is missing the tensor {name}. Convert the model again."
            )
        is_code = self.options.quantize is not None and stored.dtype == torch.int8
        if stored.shape != shape or not (stored.dtype.is_floating_point or is_code):
            raise ArtifactError(
                "wrong-shape",
                f"{name} is {stored.dtype} {list(stored.shape)}, but the runtime needs a float tensor of shape "
                f"{list(shape)}. Convert the model again.",
            )
        with as_artifact_error():
            return self._cast_as_loader_does(name, self.read_stored(stored))

    def read_stored(self, stored: SourceTensor) -> Tensor:
        """Returns a tensor as it is stored. Raises `ArtifactError` if its file cannot be read."""
        if self.on_read:
            for part in stored.parts:
                self.on_read(part)
        with as_artifact_error():
            return stored.read()

    def read_codes(self, name: Name, shape: Shape) -> Tensor:
        """Returns the int8 or FP8 codes of a quantized matrix of this shape, unpacked."""
        return self.read(name, shape)

    def read_decoded(self, matrix: QuantizedMatrix) -> Tensor:
        """Returns a quantized matrix in fp32. Only a target without an emulator needs this."""
        raise NotImplementedError

    def check_loading(self, **options: Any) -> list[Finding]:
        """Loads a quantized artifact with transformers, and returns any warnings. It is needed like `read_decoded`."""
        raise NotImplementedError

    @abstractmethod
    def _cast_as_loader_does(self, name: Name, tensor: Tensor) -> Tensor:
        """Returns `tensor` cast the way that the runtime's loader casts it."""
