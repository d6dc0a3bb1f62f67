"""The public functions. Their arguments are the command line's flags."""

import os
from pathlib import Path
from typing import Literal

import torch

from llmconv.convert.neuron_limits import choose_class
from llmconv.errors import machine_faults
from llmconv.pipeline.choices import deepspeed_options, neuron_options
from llmconv.pipeline.conversion import Request, convert
from llmconv.pipeline.verdict import under_strict
from llmconv.policies.binding import open_source
from llmconv.report import Report
from llmconv.validate.method import Method
from llmconv.validate.prompts import read_prompts

Where = str | os.PathLike[str]


@machine_faults()
def to_neuron(
    model: Where = ".",
    output: Where | None = None,
    *,
    tp: int | None = None,
    amp: str | torch.dtype | None = None,
    n_positions: int | None = None,
    batch_size: int = 1,
    keep_architecture: bool = False,
    format: Literal["split", "safetensors"] = "split",
    compile: bool = False,
    instance: str | None = None,
    neuron_python: Where | None = None,
    revision: str | None = None,
    check: str = "auto",
    prompts: Where | None = None,
    thorough: bool = False,
    max_kl: float | None = None,
    repair: bool = True,
    strict: bool = False,
    dry_run: bool = False,
    force: bool = False,
) -> Report:
    """Convert a folder or a Hub id for transformers-neuronx.

    Raises `ArtifactError`, whose `report` says why, if the result fails its checks. Nothing is published then.
    """
    request = Request(_path(output), _method(check, prompts, thorough, neuron_python), repair, strict, dry_run, force)
    source = open_source(model, revision)
    options = neuron_options(
        source,
        choose_class(source.model_type, source.model.spec, keep_architecture),
        degree=tp,
        dtype=amp,
        max_length=n_positions,
        batch_size=batch_size,
        keep_architecture=keep_architecture,
        format=format,
        compile=compile,
        instance=instance,
        max_kl=max_kl,
    )
    return convert(source, options, request)


@machine_faults()
def to_deepspeed(
    model: Where = ".",
    output: Where | None = None,
    *,
    mp: int = 1,
    dtype: str | torch.dtype | None = None,
    max_tokens: int | None = None,
    revision: str | None = None,
    check: str = "auto",
    prompts: Where | None = None,
    thorough: bool = False,
    max_kl: float | None = None,
    repair: bool = True,
    strict: bool = False,
    dry_run: bool = False,
    force: bool = False,
) -> Report:
    """Convert a folder or a Hub id for DeepSpeed's inference kernels. Fails as `to_neuron` does."""
    request = Request(_path(output), _method(check, prompts, thorough, None), repair, strict, dry_run, force)
    source = open_source(model, revision)
    options = deepspeed_options(source, degree=mp, dtype=dtype, max_length=max_tokens, max_kl=max_kl)
    return convert(source, options, request)


@machine_faults()
def check(
    artifact: Where,
    source: Where | None = None,
    *,
    revision: str | None = None,
    check: str = "auto",
    prompts: Where | None = None,
    thorough: bool = False,
    max_kl: float | None = None,
    strict: bool = False,
    record: bool = False,
    tp: int | None = None,
    amp: str | torch.dtype | None = None,
    n_positions: int | None = None,
    batch_size: int | None = None,
    neuron_python: Where | None = None,
) -> Report:
    """Compare an artifact, or a Neuron folder with no manifest, with its source. A failure is the report's verdict."""
    from llmconv.pipeline.recheck import recheck

    given = {"degree": tp, "dtype": amp, "max_length": n_positions, "batch_size": batch_size, "max_kl": max_kl}
    method = _method(check, prompts, thorough, neuron_python)
    return under_strict(recheck(Path(artifact), source, revision, given, method, record), strict)


def _path(where: Where | None) -> Path | None:
    return None if where is None else Path(where)


def _method(level: str, prompts: Where | None, thorough: bool, neuron_python: Where | None) -> Method:
    return Method(level, [] if prompts is None else read_prompts(Path(prompts)), thorough, _path(neuron_python))
