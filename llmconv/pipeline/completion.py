"""Greedy text from an artifact, on processes that start and end with the call."""

from pathlib import Path

from llmconv.errors import InputError
from llmconv.pipeline.loading import emulator_backend
from llmconv.release.manifest import read_manifest
from llmconv.serving.greedy import greedy
from llmconv.source.tokenizer import load_tokenizer
from llmconv.targets import target_named
from llmconv.targets.planning import open_emulator
from llmconv.targets.runtime import Machine


def complete(
    artifact: Path, prompt: str, max_new_tokens: int, backend: str, machine: Machine | None = None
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

    runtime = None if backend == "emulator" else target_named(options.target).runtime(machine or Machine())
    if runtime and backend == "auto" and runtime.obstacle("device", open_emulator(artifact, options).spec, options):
        runtime = None
    if runtime:
        tokens = runtime.generate(artifact, options, ids, max_new_tokens)
    else:
        tokens = greedy(emulator_backend(artifact, options), artifact, options, ids, max_new_tokens)
    text = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return text, options.target if runtime else "emulator"
