"""What the reference and the emulators give for one layer."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LayerOutputs:
    """A layer's result and the values on the way to it. Each is [rows, tokens, channels]."""

    context: Tensor  # all heads, before attention's output projection
    attention: Tensor  # after it, with its bias: what attention adds to the residual
    output: Tensor
    keys: Tensor | None = None  # emulators only: all key-value heads
    routing_margin: Tensor | None = None  # [rows, tokens]: between the last expert chosen and the first passed over
    mlp: Tensor | None = None  # the reference only: what the MLP adds to the residual
