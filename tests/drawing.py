"""Draws a family, a shape, settings, a degree and a dtype from a seed."""

import random

import torch

from tests import tiny

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def draw(seed):
    """The arguments of `tiny.save`, and those of `attempt`. The target may refuse them."""
    pick = random.Random(seed).choice
    family, target = pick(tiny.FAMILIES), pick(["neuron", "deepspeed"])
    heads, head_dim = pick([2, 3, 4, 6, 8, 12]), pick([8, 16, 24, 32])
    hidden = heads * head_dim
    scaling = pick([None, None, {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 2.0}])
    gated = {
        "num_key_value_heads": pick([count for count in range(1, heads + 1) if heads % count == 0]),
        "intermediate_size": pick([2 * hidden, 3 * hidden, 100]),
        "rope_theta": pick([1e4, 1e6]),
        "rope_scaling": scaling,
        "head_dim": head_dim,
        "rms_norm_eps": pick([1e-5, 1e-6]),
    }
    settings = {
        "gpt2": {"scale_attn_by_inverse_layer_idx": pick([False, True]), "n_inner": pick([None, 2 * hidden])},
        "gpt_neo": {"window_size": pick([7, 32, 256])},
        "gptj": {"rotary_dim": pick([4, head_dim]), "layer_norm_epsilon": pick([1e-5, 1e-6])},
        "gpt_neox": {
            "rotary_pct": pick([0.25, 0.5, 1.0]),
            "use_parallel_residual": pick([True, True, False]),
            "attention_bias": pick([True, False]),
            "hidden_act": pick(["gelu", "gelu_fast"]),
        },
        "opt": {
            "do_layer_norm_before": pick([True, True, False]),
            "word_embed_proj_dim": pick([hidden, hidden, 32]),
            "enable_bias": pick([True, True, False]),
        },
        "bloom": {},
        "llama": gated | {"attention_bias": pick([False, False, True])},
        "mistral": gated | {"sliding_window": pick([None, 5, 33])},
        "qwen2": gated | {"use_sliding_window": pick([False, True]), "sliding_window": 11, "max_window_layers": 1},
        "mixtral": gated | {"num_local_experts": pick([2, 4, 8]), "num_experts_per_tok": pick([1, 2])},
    }[family]
    length = pick([24, 64, 140, 330])
    settings |= {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": pick([1, 2, 3])}
    settings |= {"vocab_size": pick([67, 128, 301]), "tie_word_embeddings": pick([False, True])}
    settings |= {"max_position_embeddings": length, "seed": seed, "dtype": DTYPES[pick(list(DTYPES))]}
    options = {"degree": pick([1, 2, 2, 3, 4, 8]), "dtype": pick(list(DTYPES))}
    options |= {"length": length} if family == "bloom" else {}
    options |= {"batch_size": pick([1, 2, 4])} if target == "neuron" else {}
    return {"family": family, **settings}, {"target": target, **options}
