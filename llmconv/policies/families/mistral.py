"""Mistral: Llama with one sliding window for all layers."""

from dataclasses import replace
from typing import Any

from llmconv.policies import settings
from llmconv.policies.families import llama
from llmconv.policies.spec import Spec


def describe(config: Any) -> Spec:
    if getattr(config, "layer_types", None):
        raise settings.refused("layer_types", "a list", "transformers loads such a model as ministral, another family.")
    spec = llama.shaped_like_llama(config)
    return replace(spec, windows=(settings.window("sliding_window", config.sliding_window),) * spec.layers)


POLICY = replace(llama.POLICY, describe=describe)
