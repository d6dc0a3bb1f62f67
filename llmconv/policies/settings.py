"""Readers for the config settings that several families share."""

from dataclasses import replace
from typing import Any

import torch

from llmconv.errors import InputError, UnsupportedError
from llmconv.policies.spec import LayerSpec, Rotary

_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_erf"),
    "swish": "silu",
}
_SCALINGS = ("linear", "llama3", "yarn")


def activation(name: str) -> str:
    """The spec's name for a config's activation."""
    return _ACTIVATIONS.get(name, name)


def refused(setting: str, value: object, advice: str) -> UnsupportedError:
    """The error for a setting that a `Spec` cannot express."""
    return UnsupportedError(
        "unsupported-setting", f"config.json sets {setting} to {value!r}, which no target can compute. {advice}"
    )


def contradiction(problem: str) -> InputError:
    """The error for a config that disagrees with itself."""
    return InputError("bad-config", f"config.json: {problem}. Restore the config that the weights were saved with.")


def sizes(config: Any, *, grouped: bool = False) -> dict[str, Any]:
    """The Spec fields that transformers names alike in every family. Only `grouped` families read two more."""
    if getattr(config, "add_cross_attention", False):
        raise refused("add_cross_attention", True, "Convert a decoder-only model.")
    hidden, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) if grouped else None
    kv_heads = (config.num_key_value_heads if grouped else None) or heads
    if head_dim is None and hidden % heads:
        raise contradiction(f"{heads} heads do not divide the hidden size, {hidden}")
    if heads % kv_heads:
        raise contradiction(f"{kv_heads} key-value heads do not divide the {heads} attention heads")
    head_dim = head_dim or hidden // heads
    return {
        "per_layer": (LayerSpec(),) * config.num_hidden_layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "vocab": config.vocab_size,
        "max_positions": getattr(config, "max_position_embeddings", None),
        "tied": bool(config.tie_word_embeddings),
    }


def check_padding_row(config: Any) -> None:
    """Refuses a padding token outside the vocabulary, with which torch cannot build the embedding."""
    if not -config.vocab_size <= (config.pad_token_id or 0) < config.vocab_size:
        raise contradiction(f"pad_token_id is {config.pad_token_id}, and the vocabulary has {config.vocab_size} tokens")


def window(setting: str, size: int | None) -> int | None:
    """The size of an attention window, once it is known to be usable."""
    if size is not None and size < 1:
        raise contradiction(f"{setting} is {size}, so no token would see itself")
    return size


def plain_rotary(dim: int, head_dim: int, base: float, *, interleaved: bool = False) -> Rotary:
    """Rotary positions on `dim` channels, with no scaling."""
    if dim % 2 or not 0 < dim <= head_dim:
        raise refused("the rotary width", dim, f"It must be even, and between 2 and the head size, {head_dim}.")
    if not isinstance(base, int | float) or not 0 < base < float("inf"):
        raise contradiction(f"the rotary base is {base!r}, and must be a positive number")
    # In f32, as transformers and the runtimes do: f64 frequencies part from theirs at far positions.
    frequencies = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    return Rotary(dim=dim, base=float(base), frequencies=tuple(frequencies.tolist()), interleaved=interleaved)


def rotary(config: Any, head_dim: int, *, partial: bool = False) -> Rotary:
    """Reads rotary positions from `rope_parameters`, where transformers gathers every older spelling."""
    scaling = dict(config.rope_parameters)
    scaling.pop("type", None)
    fraction = scaling.pop("partial_rotary_factor", 1.0)
    if fraction != 1.0 and not partial:
        raise refused("partial_rotary_factor", fraction, "transformers rotates whole heads in this family: remove it.")
    plain = plain_rotary(int(head_dim * fraction), head_dim, scaling.pop("rope_theta"))
    kind = scaling["rope_type"]
    if kind in ("default", "dynamic"):  # dynamic scaling starts past max_position_embeddings, where no artifact goes
        return plain
    if kind not in _SCALINGS:
        raise refused("the rope type", kind, f"The supported types are default, dynamic, {', '.join(_SCALINGS)}.")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    try:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise contradiction(f"its {kind} rope settings are incomplete ({error!r})") from error
    return replace(plain, scaling=scaling, frequencies=tuple(frequencies.tolist()), gain=float(gain))
