"""A small copy of a config, which keeps every setting that is not a size."""

import copy
from typing import Any

HEADS, VOCAB, MLP_WIDTH, EXPERTS, WINDOW = 4, 64, 32, 4, 5

_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_AT_MOST = {
    "vocab_size": VOCAB,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"), MLP_WIDTH),
    **dict.fromkeys(("num_local_experts", "num_experts"), EXPERTS),
    "num_experts_per_tok": EXPERTS // 2,
    **dict.fromkeys(("sliding_window", "window_size"), WINDOW),
    "pad_token_id": 0,
}
_LAYER_KINDS = ("layer_types", "attention_layers")


def _kinds(config: Any) -> dict[str, list[Any]]:
    return {name: value for name in _LAYER_KINDS if isinstance(value := getattr(config, name, None), list)}


def first_layers_of_each_kind(config: Any) -> set[int]:
    """As transformers' config tells them apart, whatever a policy has made of it."""
    firsts = {own.index(kind) for own in _kinds(config).values() for kind in own}
    return {index for index in firsts if index < config.num_hidden_layers}


def shrunken(config: Any) -> Any:
    """The config with few heads, experts and layers. The head size stays, and so do the rotary settings."""
    small = copy.deepcopy(config)
    heads, hidden = config.num_attention_heads, config.hidden_size
    if heads > HEADS:
        small.num_attention_heads, small.hidden_size = HEADS, hidden // heads * HEADS
        for name in _KV_HEADS:
            if count := getattr(config, name, None):
                setattr(small, name, HEADS if count == heads else min(count, HEADS // 2))
        if getattr(config, "word_embed_proj_dim", None) == hidden:
            small.word_embed_proj_dim = small.hidden_size
    for name, most in _AT_MOST.items():
        if isinstance(value := getattr(config, name, None), int) and not 0 <= value <= most:
            setattr(small, name, most)
    kept = {*range(min(2, config.num_hidden_layers)), *first_layers_of_each_kind(config)}
    small.num_hidden_layers = len(kept)
    for name, own in _kinds(config).items():
        setattr(small, name, [kind for index, kind in enumerate(own) if index in kept])
    return small
