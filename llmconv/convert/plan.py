"""Defines `Plan`, a lazy description of the files that a conversion will write."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from llmconv.errors import UnsupportedError
from llmconv.numerics import short_dtype_name
from llmconv.options import Dtype, Options
from llmconv.policies.model import Lazy
from llmconv.policies.spec import Spec
from llmconv.report import Finding, Place, Rewrite
from llmconv.source.weights.tensors import all_finite, is_open_bound
from llmconv.system.buffers import allocate
from llmconv.text.versions import TextReader

STRIP_COLUMNS, STRIP_ELEMENTS = 128, 2**16  # the fewest columns, and the fewest elements, to transpose at a time
SMALL_BYTES = 2**17  # a smaller tensor costs more in Python than in copying, so threads and tiling would slow it down
BATCH_OUTPUTS, BATCH_BYTES = 8, 8 * 2**20  # the limits of a batch; a larger output is a batch by itself


def _copy_contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = allocate(tensor.shape, dtype)
    if tensor.dim() != 2 or tensor.stride(1) == 1 or result.nbytes < SMALL_BYTES:
        return result.copy_(tensor)
    # Rows that are a power of two apart compete for the same CPU cache lines. Copying through a padded buffer is
    # several times faster.
    columns = max(STRIP_COLUMNS, STRIP_ELEMENTS // len(tensor))
    strip = torch.empty(columns, len(tensor) + 32, dtype=dtype)[:, : len(tensor)]
    for source, target in zip(tensor.T.split(columns), result.split(columns, 1), strict=True):
        target.copy_(strip[: len(source)].copy_(source).T)
    return result


class Name(NamedTuple):
    """Identifies a tensor in an artifact."""

    key: str
    rank: int | None = None  # None if all ranks read the same tensor

    def __str__(self) -> str:
        return self.key if self.rank is None else f"{self.key} on rank {self.rank}"


def format_slice_key(key: str, index: int) -> str:
    """Returns the key that a plan uses for one slice of a stacked tensor, such as one expert's matrix."""
    return f"{key}[{index}]"


@dataclass(frozen=True)
class Output:
    """One tensor of the artifact."""

    name: Name
    place: Place
    value: Lazy
    dtype: torch.dtype
    stack: str | None = None  # in a rank's file, the key of the stacked tensor that this output is a slice of

    @property
    def size(self) -> int:
        return prod(self.value.shape) * self.dtype.itemsize

    def load(self) -> Tensor:
        """Returns the tensor, contiguous and with unshared storage, because torch.save writes the entire storage."""
        tensor = self.cast(self.value.load(self.dtype))
        return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else _copy_contiguous(tensor, self.dtype)

    def cast(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` (the value or some of its rows) contiguous and in the output's dtype, copied only if needed.

        Raises `UnsupportedError` on overflow.
        """
        is_code = self.dtype.itemsize == 1  # its scale keeps it in range
        may_overflow = (self.value.computed and not is_code) or (
            tensor.dtype != self.dtype and torch.finfo(tensor.dtype).max > torch.finfo(self.dtype).max
        )
        if tensor.dtype != self.dtype or not tensor.is_contiguous():
            tensor = _copy_contiguous(tensor, self.dtype)
        if may_overflow and not all_finite(tensor) and not is_open_bound(self.name.key, tensor):
            raise UnsupportedError(
                "cast-overflow",
                f"{self.name} (from {self.value.origin}) has values too large for {short_dtype_name(self.dtype)}. "
                f"Convert to {'bf16 or f32' if self.dtype == torch.float16 else 'f32'} instead.",
            )
        return tensor


def batch_outputs(outputs: Iterable[Output]) -> Iterator[list[Output]]:
    """Yields consecutive outputs of one place in batches, each with enough work to hand to a thread."""
    batch: list[Output] = []
    size = 0
    for output in outputs:
        if batch and (
            len(batch) == BATCH_OUTPUTS or size + output.size > BATCH_BYTES or output.place != batch[0].place
        ):
            yield batch
            batch, size = [], 0
        batch.append(output)
        size += output.size
    if batch:
        yield batch


@dataclass(frozen=True)
class WeightFile:
    """One weight file. torch.save writes `tensor` and `state-dict` files; streaming.py writes `shard` and `ranks`."""

    path: str
    kind: Literal["tensor", "state-dict", "safetensors", "shard", "ranks"]
    outputs: list[Output]

    @property
    def size(self) -> int:
        """The size of the tensors in bytes. Outputs that share a value, such as a tied lm_head, count once."""
        return sum({id(output.value): output.size for output in self.outputs}.values())


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix that the artifact stores as codes and scales. The first three lists have an entry for each rank."""

    shards: list[Output]  # what an unquantized artifact would store
    codes: list[Name]
    scales: list[Name]
    source_keys: list[str]  # the checkpoint's tensors that it is made from
    transposed: bool = False  # it is stored as [in, out], with scales of shape [1, out]
    row_parallel: bool = False  # each rank has a part of every output channel, and the same scales
    centered: bool = False  # a rewrite subtracted its mean row
    can_be_kept: bool = True  # --keep-float may name it

    @property
    def place(self) -> Place:
        return self.shards[0].place

    @property
    def names(self) -> list[Name]:
        return [*self.codes, *self.scales]


@dataclass(frozen=True)
class Quantization:
    """What --quantize did to a plan."""

    matrices: list[QuantizedMatrix]
    unquantized_size: int  # of all weights, in bytes
    round_rows: Callable[[Tensor], Tensor]  # quantizes an [out, in] matrix, and returns the decoded weights in fp32
    rounds_activations: bool = False  # the runtime rounds the input of each quantized matrix to FP8

    def list_matrices(self, rewritten: bool) -> list[QuantizedMatrix]:
        """Returns the matrices of the stages in which a rewrite or an adapter computes a matrix, or of the others."""
        places = {matrix.place for matrix in self.matrices if matrix.shards[0].value.computed}
        return [matrix for matrix in self.matrices if (matrix.place in places) == rewritten]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that a target will write, and what the report should say about it."""

    options: Options
    spec: Spec | None  # the source's spec after the rewrites, which the runtime must compute; None without a policy
    runtime_class: str
    rewrites: list[Rewrite]
    findings: list[Finding]
    weights: list[WeightFile]
    documents: dict[str, Any]  # JSON files, by path
    limits: list[str]
    load_lines: Callable[[str | None], str]  # returns the loading snippet; takes a folder, like `path_expression`
    alternative_load_lines: Callable[[str | None], str] = lambda folder: ""  # comments that show another loader
    text: TextReader = field(default_factory=TextReader)
    serve_lines: str | None = None  # shell commands that serve the artifact with vLLM, run from inside its folder
    serve_length: int | None = None  # the --max-model-len that `serve_lines` sets
    serve_dtype: Dtype | None = None  # the --dtype that `serve_lines` sets, if it may differ from the artifact's
    dropped: Mapping[str, str] = field(default_factory=dict)  # the roles that are not written, each with the reason
    until_device_run: Sequence[Finding] = ()  # warnings that a passing run on a device clears
    quantization: Quantization | None = None
    not_checked: Sequence[str] = ()  # the parts of the artifact that no probe runs
    # Advice to add if the fp16/bf16 error check or the precision check fails.
    on_precision_failure: Sequence[Finding] = ()
    # Fields of config.json that an earlier release wrote differently, each with that value. Validation accepts it too.
    earlier_config: Mapping[str, Any] = field(default_factory=dict)

    def build_all_load_snippets(self, folder: str | None) -> str:
        """Returns the code snippet that loads the artifact, followed by any alternative snippet."""
        return self.load_lines(folder) + self.alternative_load_lines(folder)

    def outputs(self) -> Iterator[Output]:
        return (output for file in self.weights for output in file.outputs)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.weights)


def find_unchanged_files(before: Plan, after: Plan) -> set[str]:
    """Returns the paths of the weight files that both plans copy from the same source tensors without arithmetic."""

    def list_copied_files(plan: Plan) -> set[tuple[Any, ...]]:
        return {
            (file.path, *((o.name, o.dtype, o.value.shape, o.value.origin) for o in file.outputs))
            for file in plan.weights
            if not any(output.value.computed for output in file.outputs)
        }

    return {entry[0] for entry in list_copied_files(before) & list_copied_files(after)}
