"""Shows that the reference can follow a model, before anything is judged by it.

A shrunken copy of the source's config gets random weights. Each stage of the reference, reading them under their names
on disk, must then give what an ordinary forward pass gives.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from llmconv.errors import UnsupportedError
from llmconv.reference.model import Reference, empty_model, layers_of
from llmconv.reference.shrinking import shrunken
from llmconv.source.checkpoint import Checkpoint
from llmconv.source.files import cause_of

TOKENS, CHUNK = 9, 6  # past the shrunken window, and in two calls, so that the KV cache is used
TOLERANCE = 1e-4  # relative; both sides run the same code, and differ only in the order of their sums

_proven: set[str] = set()  # shrunken configs, as JSON


def open_reference(checkpoint: Checkpoint, device: torch.device) -> Reference:
    """The reference for a source. Raises `UnsupportedError` if it cannot follow that model."""
    if reason := obstacle(checkpoint.config):
        raise UnsupportedError(
            "reference-cannot-follow",
            f"llmconv cannot run this {checkpoint.config.model_type} model one layer at a time, so it has nothing to "
            f"check an artifact against: {reason}. Upgrade llmconv, or use the transformers that it was released with.",
        )
    dtypes = {key: stored.dtype for key, stored in checkpoint.tensors.items()}
    return Reference(checkpoint.config, dtypes, checkpoint.read, device)


@torch.no_grad()
def obstacle(config: Any) -> str | None:
    """Where the reference parts from an ordinary forward pass on a small model like this one, or None."""
    try:
        small = shrunken(config)
        if (settings := small.to_json_string(use_diff=False)) in _proven:
            return None
        for stage, found, expected in _stages(small):
            if found.shape != expected.shape or not (found - expected).norm() <= TOLERANCE * expected.norm():
                return f"on a small copy of it, {stage} differs from an ordinary forward pass"
    except MemoryError:
        raise
    except Exception as error:  # transformers' code may raise anything when it is driven in a way that it does not suit
        return f"a small copy of it raised {type(error).__name__}, {cause_of(error)}"
    _proven.add(settings)
    return None


def _stages(config: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each stage's name, what the reference gives from the ordinary pass's input, and what that pass gave."""
    model, generator = empty_model(config), torch.Generator().manual_seed(0)
    _randomise(model, generator)
    length = min(TOKENS, getattr(config, "max_position_embeddings", None) or TOKENS)
    ids, mask = torch.randint(config.vocab_size, (1, length), generator=generator), torch.ones(1, length).bool()
    hidden: list[Tensor] = []
    layers_of(model)[0].register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0].clone()))
    for layer in layers_of(model):
        layer.register_forward_hook(lambda *seen: hidden.append(seen[2][0] if isinstance(seen[2], tuple) else seen[2]))
    logits = model(input_ids=ids, attention_mask=mask.long(), use_cache=False)[0]

    stored = revert_weight_conversion(model, model.state_dict())
    reference = Reference(config, dict.fromkeys(stored, torch.float32), stored.__getitem__, torch.device("cpu"))
    reference.chunk = CHUNK
    with reference.embedding() as embed:
        yield "the embedding", embed(ids, torch.arange(length)[None]), hidden[0]
    for index in range(len(reference.layers)):
        with reference.loaded(index):
            outputs = reference.layer(index, hidden[index], mask)
            yield f"layer {index}", outputs.output, hidden[index + 1]
            resumed = reference.layer(index, hidden[index], mask, attention=outputs.attention)
            yield f"layer {index}'s MLP", resumed.output, hidden[index + 1]
    with reference.head() as head:
        yield "the head", head(hidden[-1][0]), logits[0]


def _randomise(model: Any, generator: torch.Generator) -> None:
    """Norms and biases are random too, so that leaving one out shows."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            values = torch.rand(weight.shape, generator=generator) - 0.5
            values = values + (name == "weight") if weight.dim() == 1 else values * 3 * weight.shape[-1] ** -0.5
            setattr(module, name, nn.Parameter(values, requires_grad=False))
    model.tie_weights()
