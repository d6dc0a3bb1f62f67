"""Greedy text from an artifact, on ranks that start and end with the call."""

from pathlib import Path
from typing import Literal

import torch

from llmconv import progress
from llmconv.errors import InputError
from llmconv.options import Options
from llmconv.release.manifest import read_manifest
from llmconv.runtimes.deepspeed.device import DeepSpeedDevice
from llmconv.runtimes.deepspeed.files import DeepSpeedFiles
from llmconv.runtimes.deepspeed.group import join
from llmconv.runtimes.deepspeed.ranks import run_ranks
from llmconv.runtimes.loaded import load, require_kernels
from llmconv.source.tokenizer import load_tokenizer


def complete(
    artifact: Path, prompt: str, max_new_tokens: int, backend: Literal["auto", "deepspeed", "emulator"]
) -> tuple[str, str]:
    """The prompt with its continuation, and the backend that ran. `auto` takes the kernels where they can run."""
    options = read_manifest(artifact).options
    tokenizer = load_tokenizer(artifact)
    if tokenizer is None:
        raise InputError(
            "no-tokenizer",
            f"{artifact} has no tokenizer that can be read. Convert a source that has one, "
            "or give token ids to the model from llmconv.load().",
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
    if backend == "auto":
        backend = "deepspeed" if _kernels_can_run(artifact, options) else "emulator"
    if backend == "emulator":
        tokens = _greedy(artifact, ids, max_new_tokens, backend)
    else:
        require_kernels(artifact, options, "--backend emulator")
        with progress.step("Generating on DeepSpeed's kernels"):
            tokens = run_ranks(options.degree, _on_rank, artifact.resolve(), options.degree, ids, max_new_tokens)
    return tokenizer.decode(tokens, skip_special_tokens=True), backend


def _kernels_can_run(artifact: Path, options: Options) -> bool:
    if options.target != "deepspeed":
        return False
    return DeepSpeedDevice().obstacle("device", DeepSpeedFiles(artifact, options).spec, options) is None


def _on_rank(rendezvous: str, artifact: Path, degree: int, ids: list[int], count: int) -> list[int]:
    join(degree, rendezvous)
    return _greedy(artifact, ids, count, "deepspeed")


def _greedy(artifact: Path, ids: list[int], count: int, backend: Literal["deepspeed", "emulator"]) -> list[int]:
    from transformers import GenerationConfig

    model = load(artifact, backend=backend)
    # Of the artifact's defaults only the end tokens apply: the others would sample, or penalise.
    end = model.generation_config.eos_token_id
    model.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=0, max_new_tokens=count)
    prompt = torch.tensor([ids], device=model.device)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt))[0].tolist()
