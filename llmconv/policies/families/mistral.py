"""Mistral: Llama with one sliding window for all layers."""

from dataclasses import replace
from typing import Any

from llmconv.policies import settings
from llmconv.policies.families import llama
from llmconv.policies.spec import Spec


def describe(config: Any) -> Spec:
    spec = llama.shaped_like_llama(config)
    return replace(spec, windows=(settings.window("sliding_window", config.sliding_window),) * spec.layers)


POLICY = replace(llama.POLICY, describe=describe)
