"""Qwen2 and Qwen2.5: Llama with a QKV bias, and optionally a sliding window on some layers."""

from dataclasses import replace
from typing import Any

from llmconv.policies import settings
from llmconv.policies.families import llama
from llmconv.policies.spec import Spec


def describe(config: Any) -> Spec:
    size = settings.window("sliding_window", config.sliding_window)
    known = {"full_attention": None} | ({"sliding_attention": size} if size else {})
    if len(config.layer_types) != config.num_hidden_layers or not set(config.layer_types) <= set(known):
        raise settings.contradiction(f"layer_types must name {config.num_hidden_layers} layers as {' or '.join(known)}")
    spec = llama.shaped_like_llama(config, frozenset({"qkv"}))
    return spec.with_layers(window=[known[kind] for kind in config.layer_types])


POLICY = replace(llama.POLICY, describe=describe)
