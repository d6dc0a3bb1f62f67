"""Llama: RMS norms, rotary over whole heads, grouped-query attention and a gated MLP."""

from typing import Any

from llmconv.policies import settings
from llmconv.policies.mappings import Plain
from llmconv.policies.policy import Policy
from llmconv.policies.spec import Spec


def shaped_like_llama(config: Any, biases: frozenset[str] = frozenset()) -> Spec:
    sizes = settings.sizes(config, grouped=True)
    settings.check_padding_row(config)
    return Spec(
        **sizes,
        intermediate=config.intermediate_size,
        norm="rms",
        eps=config.rms_norm_eps,
        activation=settings.activation(config.hidden_act),
        wiring="sequential",
        positions="rotary",
        biases=biases,
        gated=True,
    ).with_layers(rotary=settings.rotary(config, sizes["head_dim"]))


def describe(config: Any) -> Spec:
    present = {"qkv": config.attention_bias, "o": config.attention_bias, "mlp": config.mlp_bias}
    return shaped_like_llama(config, frozenset(name for name, there in present.items() if there))


POLICY = Policy(
    describe=describe,
    prefix="model.",
    layer_list="layers",
    before=[Plain("embed_tokens", "embed")],
    layer=[
        Plain("self_attn.q_proj", "q"),
        Plain("self_attn.k_proj", "k"),
        Plain("self_attn.v_proj", "v"),
        Plain("self_attn.o_proj", "o"),
        Plain("mlp.gate_proj", "gate"),
        Plain("mlp.up_proj", "up"),
        Plain("mlp.down_proj", "down"),
        Plain("input_layernorm", "attn_norm"),
        Plain("post_attention_layernorm", "mlp_norm"),
    ],
    after=[Plain("norm", "final_norm")],
)
