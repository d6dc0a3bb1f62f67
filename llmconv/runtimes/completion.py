"""Greedy text from an artifact, on processes that start and end with the call."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch

from llmconv import progress
from llmconv.errors import InputError, MachineError
from llmconv.options import Options
from llmconv.release.manifest import read_manifest
from llmconv.runtimes.deepspeed.device import DeepSpeedDevice
from llmconv.runtimes.deepspeed.files import DeepSpeedFiles
from llmconv.runtimes.deepspeed.group import join
from llmconv.runtimes.deepspeed.ranks import run_ranks
from llmconv.runtimes.loaded import CpuBackend, load, require_kernels
from llmconv.runtimes.neuron.files import read_settings
from llmconv.runtimes.neuron.library import NeuronLibrary
from llmconv.source.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from llmconv.runtimes.generation import LoadedModel


def complete(
    artifact: Path,
    prompt: str,
    max_new_tokens: int,
    backend: Literal["auto", "deepspeed", "neuron", "emulator"],
    neuron_python: Path | None = None,
) -> tuple[str, str]:
    """The prompt with its continuation, and the backend that ran. `auto` takes the real runtime where it can run."""
    options = read_manifest(artifact).options
    if backend not in ("auto", "emulator", options.target):
        message = f"{artifact} was converted for {options.target}. Use --backend {options.target} or emulator."
        raise InputError("bad-option", message)
    tokenizer = load_tokenizer(artifact)
    if tokenizer is None:
        raise InputError(
            "no-tokenizer",
            f"{artifact} has no tokenizer. Convert a source that has one, or give token ids to llmconv.load()'s model.",
        )
    ids = tokenizer(prompt)["input_ids"]
    if not ids:
        raise InputError("bad-input", "The prompt holds no tokens. Give some text.")
    if not 0 < max_new_tokens <= options.max_length - len(ids):
        raise InputError(
            "too-long",
            f"The prompt takes {len(ids)} of the artifact's {options.max_length} tokens, so {max_new_tokens} new ones "
            "cannot follow. Shorten the prompt or change --max-new-tokens.",
        )

    library = NeuronLibrary(neuron_python)
    if backend == "auto":
        backend = "emulator" if _obstacle(artifact, options, library) else options.target
    elif backend == "neuron" and (obstacle := _obstacle(artifact, options, library)):
        raise MachineError("no-neuron", f"{obstacle} To run the artifact without Neuron cores, use --backend emulator.")
    if backend == "emulator":
        tokens = _greedy(load(artifact, backend="emulator"), ids, max_new_tokens)
    elif backend == "neuron":
        tokens = _on_cores(library, artifact, options, ids, max_new_tokens)
    else:
        require_kernels(artifact, options, "--backend emulator")
        with progress.step("Generating on DeepSpeed's kernels"):
            tokens = run_ranks(options.degree, _on_rank, artifact.resolve(), options.degree, ids, max_new_tokens)
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False), backend


def _obstacle(artifact: Path, options: Options, library: NeuronLibrary) -> str | None:
    if options.target == "neuron":
        return library.obstacle("device", read_settings(artifact)[1], options)
    return DeepSpeedDevice().obstacle("device", DeepSpeedFiles(artifact, options).spec, options)


def _on_cores(library: NeuronLibrary, artifact: Path, options: Options, ids: list[int], count: int) -> list[int]:
    from llmconv.runtimes.generation import LoadedModel, read_generation_config

    defaults = read_generation_config(artifact)
    with library.engine("device", artifact, options) as engine:
        model = LoadedModel(CpuBackend(engine, read_settings(artifact)[1]), options, defaults)
        return _greedy(model, ids, count, rows=options.batch_size)  # the graphs take no other number of rows


def _on_rank(rendezvous: str, artifact: Path, degree: int, ids: list[int], count: int) -> list[int]:
    join(degree, rendezvous)
    return _greedy(load(artifact), ids, count)


def _greedy(model: "LoadedModel", ids: list[int], count: int, rows: int = 1) -> list[int]:
    # Of the artifact's defaults only the end tokens apply: the others would sample, or penalise.
    defaults = model.generation_config
    model.generation_config = type(defaults)(eos_token_id=defaults.eos_token_id, pad_token_id=0, max_new_tokens=count)
    prompt = torch.tensor([ids] * rows, device=model.device)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt))[0].tolist()
