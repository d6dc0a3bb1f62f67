"""The structure check of tensors: each is stored once, with the right shape and dtype, and bit-exact values.

This covers what no probe reaches: every embedding row, every MLP channel and every expert. Quantized matrices get the
half-step check instead, since replaying the quantizer would repeat its bugs.
"""

from collections import defaultdict

import torch
from torch import Tensor

from llmconv.convert.plan import SMALL_BYTES, Name, Output, QuantizedMatrix, batch_outputs
from llmconv.emulation.files import ArtifactFiles, as_artifact_error
from llmconv.errors import ArtifactError, UnsupportedError
from llmconv.numerics import share_torch_threads, short_dtype_name
from llmconv.report import Finding, Place
from llmconv.source.weights.tensors import all_finite
from llmconv.system import progress
from llmconv.system.buffers import reuse_buffers
from llmconv.system.threads import Pool
from llmconv.validate.measures import CheckResults
from llmconv.validate.request import ArtifactUnderTest
from llmconv.validate.static.quantized import check_quantized_matrix

MAX_EXPLAINED = 8  # differing tensors; the rest are counted
THREADS = 2  # each thread has one tensor and its expected value in memory
BLOCK_BYTES = 2**21  # cast and compared at a time, so that the block stays in the CPU cache
WORDS_AT_A_TIME = BLOCK_BYTES // 8
_INT_DTYPE_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_tensors(
    tested: ArtifactUnderTest, files: ArtifactFiles, results: CheckResults | None = None
) -> tuple[list[Finding], set[Name]]:
    """Compares the files with the plan. Returns the findings, and the names of the tensors that are right.

    `results` gets the figure of the half-step check.
    """
    external = tested.external is not None
    outputs = sorted(tested.plan.outputs(), key=lambda output: output.place.order())
    findings, comparable = list(files.loader_findings(tested.plan, external)), []
    matching: set[Name] = set()
    for output in outputs:
        if problem := _find_header_mismatch(output, files, external):
            code, description = problem
            findings.append(_error(code, f"{output.name} {description}. {tested.advice}", output.place))
        else:
            comparable.append(output)
    if quantization := tested.plan.quantization:
        well_formed = {output.name for output in comparable}
        matrices = [matrix for matrix in quantization.matrices if well_formed.issuperset(matrix.names)]
        errors, matching = _check_quantized(tested, files, matrices, results or CheckResults())
        findings += errors
        quantized = {name for matrix in quantization.matrices for name in matrix.names}
        comparable = [output for output in comparable if output.name not in quantized]
    matching |= _find_matching(tested, files, comparable)
    differing = [output for output in comparable if output.name not in matching]

    for output in differing[:MAX_EXPLAINED]:
        found = _read_stored(output, files)
        code = "tensor-differs" if all_finite(found) else "non-finite-tensor"
        cause = (
            _guess_cause(found, output.load())
            or _find_swapped_tensor(found, outputs)
            or _describe_extent(found, output.load())
        )
        findings.append(
            _error(code, f"{output.name} does not match the source: {cause}. {tested.advice}", output.place)
        )
    if rest := differing[MAX_EXPLAINED:]:
        findings.append(_error("tensor-differs", f"{len(rest)} more tensors differ from the source.", rest[0].place))

    planned = {output.name for output in outputs}
    if not tested.external:
        for rank in [None, *range(files.options.tp_size)]:
            if surplus := [Name(key, rank) for key in files.index(rank) if Name(key, rank) not in planned]:
                findings.append(
                    _error("unexpected-tensor", f"{surplus[0]} is not a tensor of this model. {tested.advice}")
                )
    return findings, matching


def _find_matching(tested: ArtifactUnderTest, files: ArtifactFiles, outputs: list[Output]) -> set[Name]:
    """Returns the names of the outputs whose stored values are right."""
    by_key = defaultdict(list)  # comparing a key on all ranks together lets them share one read of the source
    for output in outputs:
        by_key[output.name.key].append(output)
    batches = list(batch_outputs(output for group in by_key.values() for output in group))

    def compare(batch: list[Output]) -> list[Name]:
        return [output.name for output in batch if _matches(tested, output, _read_stored(output, files))]

    matching: set[Name] = set()
    size = sum(output.size for output in outputs)
    threads = THREADS if size >= SMALL_BYTES * len(outputs) else 1
    with (
        progress.step("Comparing tensors", size) as advance,
        share_torch_threads(threads),
        reuse_buffers(),
        Pool(threads) as pool,
    ):
        for batch, names in zip(batches, pool.map(compare, batches), strict=True):
            matching.update(names)
            advance(sum(output.size for output in batch))
    return matching


def _check_quantized(
    tested: ArtifactUnderTest, files: ArtifactFiles, matrices: list[QuantizedMatrix], results: CheckResults
) -> tuple[list[Finding], set[Name]]:
    """Runs the half-step check. Returns the errors, and the names of the codes and scales that are right."""
    errors, matching = [], set()
    with progress.step("Comparing quantized weights", len(matrices)) as advance:
        for matrix in sorted(matrices, key=lambda matrix: matrix.place.order()):
            error, worst_step = check_quantized_matrix(matrix, files, tested.advice)
            results.worst_step = max(worst_step, results.worst_step or 0.0)
            if error:
                errors.append(error)
            else:
                matching.update(matrix.names)
            advance(1)
    if rest := errors[MAX_EXPLAINED:]:
        errors[MAX_EXPLAINED:] = [
            _error(rest[0].code, f"{len(rest)} more matrices are quantized wrongly.", rest[0].place)
        ]
    return errors, matching


def _matches(tested: ArtifactUnderTest, output: Output, found: Tensor) -> bool:
    if tested.external is None:
        value = output.value.load(output.dtype)
        if output.size <= BLOCK_BYTES:
            return _equal(found, output.cast(value))
        rows = max(1, BLOCK_BYTES * len(found) // output.size)
        blocks = zip(found.split(rows), value.split(rows), strict=True)
        return all(_equal(block, output.cast(expected)) for block, expected in blocks)
    try:
        expected = output.load()
    except UnsupportedError as error:  # another tool has cast the tensor to a dtype in which it overflows
        raise ArtifactError(error.code, error.message) from error
    return _equal(found, expected) or tested.external.is_close_enough(output, found)


def _error(code: str, message: str, place: Place | None = None) -> Finding:
    return Finding(code=code, severity="error", message=message, check="structure", place=place)


def _find_header_mismatch(output: Output, files: ArtifactFiles, external: bool) -> tuple[str, str] | None:
    """Returns a finding's code and a phrase if the tensor is missing, or has the wrong shape or dtype."""
    stored = files.index(output.name.rank).get(output.name.key)
    if stored is None:
        return "missing-tensor", "is missing"
    if stored.shape != output.value.shape:
        return "wrong-shape", f"has shape {list(stored.shape)}, but should have {list(output.value.shape)}"
    cast_allowed = external and stored.dtype.is_floating_point and output.dtype.is_floating_point
    if stored.dtype != output.dtype and not cast_allowed:
        return (
            "wrong-dtype",
            f"is stored as {short_dtype_name(stored.dtype)}, but should be {short_dtype_name(output.dtype)}",
        )
    return None


def _read_stored(output: Output, files: ArtifactFiles) -> Tensor:
    with as_artifact_error():
        return files.read_stored(files.index(output.name.rank)[output.name.key]).to(output.dtype)


def _view_as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(_INT_DTYPE_BY_SIZE[tensor.dtype.itemsize])


def _equal(found: Tensor, expected: Tensor) -> bool:
    """Returns whether two tensors are equal.

    Bits are compared first, which is fastest, and then values, which allows for negative zero. The expected tensor is
    finite, so equality rules out NaN.
    """
    first, second = (_view_as_integers(tensor).numpy().ravel() for tensor in (found, expected))
    if first.nbytes % 8 == 0:
        first, second = first.view("int64"), second.view("int64")
    parts = (slice(start, start + WORDS_AT_A_TIME) for start in range(0, len(first), WORDS_AT_A_TIME))
    return all((first[part] == second[part]).all() for part in parts) or torch.equal(found, expected)


def _guess_cause(found: Tensor, expected: Tensor) -> str | None:
    """Returns a likely reason why a tensor differs, or None if the difference has no known pattern."""
    differs = found != expected
    if not all_finite(found):
        return "it contains NaN or infinite values"
    if not found[differs].any():
        return "it is all zeros" if not found.any() else f"{_describe_extent(found, expected)}, and they are zero"
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(found, expected.to(dtype).to(found.dtype)):
            return f"its values were rounded to {short_dtype_name(dtype)}"
    if found.dim() == 2 and torch.equal(found, expected.T):
        return "it is transposed"
    # The sum of the bit patterns does not depend on their order.
    found_sum, expected_sum = (_view_as_integers(tensor).numpy().sum(dtype="int64") for tensor in (found, expected))
    if found_sum == expected_sum and differs.sum() > 2:
        extent = _describe_extent(found, expected)
        return f"it has the right values in a different order, as when attention heads are permuted ({extent})"
    sample, wanted = found[differs][:4096].float(), expected[differs][:4096].float()
    factor = float((sample @ wanted) / (wanted @ wanted))  # the least-squares fit of sample = factor * wanted
    if len(sample) > 4 and (sample - factor * wanted).norm() < 0.01 * (sample - wanted).norm():
        return f"{_describe_extent(found, expected)}, by a factor of {factor:.3g}"
    return None


def _find_swapped_tensor(found: Tensor, outputs: list[Output]) -> str | None:
    """Returns a phrase that names the planned tensor whose values `found` has, or None if there is no such tensor."""
    for output in outputs:
        if output.value.shape == found.shape and output.dtype == found.dtype and _equal(found, output.load()):
            return f"it contains the values of {output.name}"
    return None


def _describe_extent(found: Tensor, expected: Tensor) -> str:
    """Returns a phrase that says how many values differ, and in which rows and columns."""
    differs = found != expected
    spans = []
    for dim, word in enumerate({1: ("element",), 2: ("row", "column")}.get(differs.dim(), ())):
        where = (differs.any(1 - dim) if differs.dim() == 2 else differs).nonzero().flatten()
        first, last = int(where[0]), int(where[-1])
        if last - first + 1 < differs.shape[dim]:
            spans.append(f"{word} {first}" if first == last else f"{word}s {first} to {last}")
    count = f"{int(differs.sum()):,} of its {differs.numel():,} values differ"
    return f"{count}, in {' and '.join(spans)}" if spans else count
