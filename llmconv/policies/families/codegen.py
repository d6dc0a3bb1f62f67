"""CodeGen: GPT-J with q, v and k, in that order, fused in four runs."""

from dataclasses import replace
from typing import Any

from llmconv.policies import settings
from llmconv.policies.families import gptj
from llmconv.policies.mappings import FusedQKV, Plain
from llmconv.policies.spec import Spec

RUNS = 4  # the degree that it was trained at, fixed in transformers' code


def describe(config: Any) -> Spec:
    if config.n_embd % RUNS:
        raise settings.contradiction(f"n_embd is {config.n_embd}, and CodeGen needs a multiple of {RUNS}")
    return gptj.describe(config)


POLICY = replace(
    gptj.POLICY,
    describe=describe,
    layer=[
        Plain("ln_1", "attn_norm"),
        FusedQKV("attn.qkv_proj", groups=RUNS, order="qvk"),
        Plain("attn.out_proj", "o"),
        Plain("mlp.fc_in", "up"),
        Plain("mlp.fc_out", "down"),
    ],
    buffers=["attn.causal_mask", *gptj.POLICY.buffers],
)
