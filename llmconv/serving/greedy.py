"""Greedy decoding of one prompt, for `llmconv generate`."""

from pathlib import Path

import torch

from llmconv.options import Options
from llmconv.serving.backend import Backend


def greedy(backend: Backend, folder: Path, options: Options, ids: list[int], count: int, rows: int = 1) -> list[int]:
    """The prompt and up to `count` new tokens. `rows` repeats the prompt, for a runtime with a fixed batch size."""
    from llmconv.serving.model import LoadedModel, read_generation_config  # which imports transformers' models

    # Of the artifact's defaults only the end tokens apply: the others would sample, or penalise.
    defaults = read_generation_config(folder)
    settings = type(defaults)(eos_token_id=defaults.eos_token_id, pad_token_id=0, max_new_tokens=count)
    prompt = torch.tensor([ids] * rows, device=backend.device)
    return LoadedModel(backend, options, settings).generate(prompt, attention_mask=torch.ones_like(prompt))[0].tolist()
