"""What shared code asks of a target. `docs/architecture.md` has the steps to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.emulation.emulator import Emulator
from llmconv.emulation.files import ArtifactFiles
from llmconv.options import Dtype, Options
from llmconv.policies.binding import Source
from llmconv.policies.features import Feature
from llmconv.policies.spec import Spec
from llmconv.reference.rounding import Rounding
from llmconv.report import Finding
from llmconv.source.checkpoint import Checkpoint
from llmconv.targets.runtime import Machine, RealRuntime

OwnOptions = TypeVar("OwnOptions", bound=Options)

CPU = torch.device("cpu")


class CannotCompute(Exception):
    """Raised by `Target.fit`. Without `advice` of the target's own, shared code names a target that would do."""

    def __init__(self, reason: str, advice: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The degrees, lengths and memory at which a target computes one model."""

    degrees: Sequence[int]  # those to suggest
    degree_obstacle: Callable[[int], str | None]  # why a degree will not do, or None if it will
    max_length: int | None
    length_cause: str = "The model has"  # what sets that length, as the start of "... 2048 positions"
    bytes_per_rank: Callable[[Any], int]  # the weights and the KV cache, from the options
    runtime_class: str | None = None  # where the runtime has several

    def allows(self, degree: int) -> bool:
        return not self.degree_obstacle(degree)


@dataclass(frozen=True, kw_only=True)
class Foreign:
    """What to expect of a folder that another tool wrote for this runtime."""

    options: Options
    findings: list[Finding] = field(default_factory=list)
    replan: Callable[[Source], Plan] | None = None  # what it should hold; None for what llmconv itself would write
    rounding: Rounding | None = None  # the casts of its weights, where they are not those of llmconv's own artifact


@dataclass(frozen=True)
class BareSource:
    """A checkpoint that no policy has read: the source of a `CheckpointTarget`."""

    checkpoint: Checkpoint


AnySource = Source | BareSource


class _AnyTarget(ABC, Generic[OwnOptions]):
    Options: type[OwnOptions]

    @property
    def name(self) -> str:
        return self.Options.model_fields["target"].default

    def runtime(self, machine: Machine) -> RealRuntime | None:
        """The real runtime, whether or not this machine can run it. None if llmconv cannot drive one."""
        return None


class CheckpointTarget(_AnyTarget[OwnOptions]):
    """A target whose plan starts from the checkpoint, and not from roles. transformers loads what it writes."""

    offer: ClassVar[str]  # the sentence with which another target's refusal points here

    @abstractmethod
    def model_types(self) -> Collection[str]:
        """Those that it may take."""

    @abstractmethod
    def vet(self, config: Any) -> None:
        """Raises `UnsupportedError` for a config of those types that it does not take."""

    @abstractmethod
    def max_length(self, config: Any) -> int | None:
        """How many positions the model has, if it has a limit."""

    @abstractmethod
    def stored_dtype(self, checkpoint: Checkpoint) -> Dtype:
        """The dtype to keep. Raises `InputError` if there is no single one."""

    @abstractmethod
    def plan(self, checkpoint: Checkpoint, options: OwnOptions) -> Plan:
        """The artifact. Each of the checkpoint's tensors is written, or dropped by name."""

    @abstractmethod
    def files(self, folder: Path, options: OwnOptions) -> ArtifactFiles:
        """The artifact's weight files. Raises `ArtifactError` if they do not open."""

    @abstractmethod
    def load(self, folder: Path) -> Any:
        """transformers' own model of the artifact."""

    @abstractmethod
    def generate(self, folder: Path, ids: list[int], count: int) -> list[int]:
        """The prompt and up to `count` greedy tokens, from that model."""


class Target(_AnyTarget[OwnOptions]):
    """One runtime. It is given only specs whose every feature it claims."""

    features: ClassVar[frozenset[Feature]]

    @abstractmethod
    def fit(self, model_type: str, spec: Spec, options: OwnOptions) -> Fit:
        """Raises `CannotCompute` for a combination of features that it lacks. The degree and length are not final."""

    @abstractmethod
    def plan(self, source: Source, options: OwnOptions, repairs: Repairs) -> Plan:
        """The artifact, for options that `fit` allows. Reads no weights. Each role is written or listed as dropped."""

    @abstractmethod
    def open(self, folder: Path, options: OwnOptions, device: torch.device = CPU) -> Emulator:
        """The runtime's emulator, working from the folder's files alone. Raises `ArtifactError` if they do not load."""

    def choose_degree(self, spec: Spec, fit: Fit, options: OwnOptions, asked: int | None) -> int:
        """The degree to convert at, where other options such as an instance bear on it."""
        return options.degree

    def instances(self, spec: Spec, fit: Fit, options: OwnOptions) -> dict[str, int] | None:
        """The instance types that the model fits, each with its recommended degree. None if the target has none."""
        return None

    def recognises(self, folder: Path) -> bool:
        """Whether a folder with no manifest is in this runtime's layout, and `foreign` can judge it."""
        return False

    def foreign(self, folder: Path, source: Source, given: Mapping[str, Any]) -> Foreign:
        """Describes a folder that `recognises` accepts. `given` holds the options that the user loads it with."""
        raise NotImplementedError
