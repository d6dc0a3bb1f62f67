"""Applies a LoRA adapter as it was trained: beside each module, whose own weights stay the base's.

Nothing here is shared with the merge, the scale included, so a mistake in one of the two shows.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmconv.source.adapter import Lora, read_factor
from llmconv.source.checkpoint import Checkpoint

BLOCK = 2**22  # elements of a matrix that are held in f32 at a time


@dataclass
class LoraHook:
    """A forward hook that adds the update to a module's output. It needs none of the module's weights in place."""

    lora: Lora
    gain: Tensor | None = None  # DoRA's, for each output
    tokens: Tensor | None = None  # where an embedding holds only some rows of its table, the token of each

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        values = inputs[0]
        a, b = (read_factor(stored).to(output.device) for stored in (self.lora.a, self.lora.b))
        if isinstance(module, nn.Embedding):
            low = a.T[values if self.tokens is None else self.tokens[values]] * getattr(module, "embed_scale", 1.0)
        else:
            low = F.linear(values.float(), a)
        adapted = output + F.linear(low, b) * self.scale
        if self.gain is not None:
            # The gain leaves the bias alone. What the module makes of zeros is its bias, however that is held.
            biased = getattr(module, "bias", None) is not None
            bias = module.forward(values.new_zeros(1, values.shape[-1]))[0] if biased else 0
            adapted = (adapted - bias) * self.gain.to(output.device) + bias
        return adapted.to(output.dtype)

    @property
    def scale(self) -> float:
        return self.lora.alpha * self.lora.rank ** (-0.5 if self.lora.rank_stabilised else -1)

    def measure_gain(self, matrix: Tensor) -> None:
        """Sets DoRA's gain: the learned length of each output's weights, over their length with the update."""
        assert self.lora.magnitude is not None
        a, b, step = read_factor(self.lora.a), read_factor(self.lora.b), max(1, BLOCK // self.lora.a.shape[1])
        blocks = zip((matrix.T if self.lora.transposed else matrix).split(step), b.split(step), strict=True)
        lengths = [(rows + self.scale * (part @ a)).norm(dim=1, dtype=torch.float64) for rows, part in blocks]
        self.gain = (read_factor(self.lora.magnitude) / torch.cat(lengths)).float()


def attach(model: nn.Module, checkpoint: Checkpoint) -> dict[nn.Module, LoraHook]:
    """Hooks the checkpoint's adapter, if it has one, into transformers' model of it. Returns each module's hook."""
    hooks = {}
    for lora in checkpoint.adapter.loras if checkpoint.adapter else ():
        module, hook = model.get_submodule(lora.module), LoraHook(lora)
        if lora.magnitude:
            hook.measure_gain(checkpoint.read(lora.key))
        module.register_forward_hook(hook, prepend=True)
        hooks[module] = hook
    return hooks
