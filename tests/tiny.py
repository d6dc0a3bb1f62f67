"""Tiny random checkpoints. Biases and norms are random and attention is far from uniform, so that faults show."""

import copy
import zlib

import torch
import transformers

from llmconv.targets.neuron.classes import CLASSES

FAMILIES = ("gptj", "gpt2", "gpt_neo", "gpt_neox", "opt", "bloom", "llama", "mistral", "qwen2", "mixtral")
NEURON_FAMILIES = tuple(family for family in FAMILIES if family != "qwen2")
DEEPSPEED_FAMILIES = tuple(family for family in FAMILIES if family != "mixtral")
PAIRS = [("neuron", family) for family in NEURON_FAMILIES] + [("deepspeed", family) for family in DEEPSPEED_FAMILIES]
WINDOW = 40


def length(target, family, wanted=64):
    """A length that the target takes. A family that borrows a Neuron class may have to stay inside its window."""
    return WINDOW if target == "neuron" and family not in CLASSES else wanted


def config(family, **overrides):
    settings = {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 2, "vocab_size": 67}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if family != "bloom":
        settings["max_position_embeddings"] = 160
    else:
        overrides.pop("max_position_embeddings", None)
    size = settings | overrides
    hidden, heads, layers = size["hidden_size"], size["num_attention_heads"], size["num_hidden_layers"]
    gated = {"intermediate_size": 3 * hidden, "num_key_value_heads": heads // 2 if heads % 2 == 0 else heads}
    settings |= {
        "gptj": {"rotary_dim": hidden // heads // 2},
        "gpt_neo": {
            "attention_types": [[[("global", "local")[i % 2] for i in range(layers)], 1]],
            "window_size": WINDOW,
        },
        "gpt_neox": {"intermediate_size": 4 * hidden, "rotary_pct": 0.5, "hidden_act": "gelu_new"},
        "opt": {"ffn_dim": 4 * hidden},
        "llama": gated,
        "mistral": gated | {"sliding_window": WINDOW},
        "qwen2": gated,
        "mixtral": gated | {"num_local_experts": 4, "intermediate_size": hidden},
    }.get(family, {})
    overrides = copy.deepcopy(overrides)  # transformers writes into a rope_scaling dict
    config_class = transformers.CONFIG_MAPPING[family]
    return config_class(**{config_class.attribute_map.get(k, k): v for k, v in (settings | overrides).items()})


def build(family, seed=0, **overrides):
    model = transformers.AutoModelForCausalLM.from_config(config(family, **overrides), attn_implementation="eager")
    head_dim = model.config.hidden_size // model.config.num_attention_heads
    for name, weight in model.requires_grad_(False).named_parameters():
        values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed))
        owner = model.get_submodule(name.rpartition(".")[0])
        if weight.dim() == 1:
            values = 0.2 * values + name.endswith("weight")
        elif isinstance(owner, torch.nn.Embedding):
            values *= 2 * weight.shape[1] ** -0.5
        else:
            values *= weight.shape[0 if type(owner).__name__ == "Conv1D" else -1] ** -0.5
            if any(part in name for part in ("q_proj", "k_proj", "c_attn", "query_key")):
                values *= 1.4 * (head_dim**-0.25 if family == "gpt_neo" else 1)
        weight.copy_(values)
    return model.eval()


def save(folder, family, dtype=torch.float32, seed=0, **overrides):
    build(family, seed, **overrides).to(dtype).save_pretrained(folder)
    return folder
