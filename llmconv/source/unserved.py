"""Well-known families that have no policy, each with what it has that the Neuron and DeepSpeed runtimes lack."""

_GEMMA_3 = "norms after attention and after the MLP, and rotary positions that differ between layers"
_SHARED_EXPERT = "a shared expert beside the routed ones"
_LATENT = "latent attention and shared experts"
_RECURRENT = "recurrent layers"

REASONS = {
    "gemma2": "norms after attention and after the MLP, and soft caps on its scores and logits",
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA_3),
    **dict.fromkeys(("olmo2", "olmo3"), "its norms after attention and after the MLP, and not ahead of them"),
    "olmoe": "query and key norms that span all heads",
    "smollm3": "layers without rotary positions",
    "stablelm": "biased LayerNorms with a gated MLP",
    **dict.fromkeys(("cohere", "cohere2"), "a parallel residual with a gated MLP"),
    **dict.fromkeys(("qwen2_moe", "granitemoeshared", "glm4_moe", "llama4", "llama4_text"), _SHARED_EXPERT),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT),
    "phimoe": "a router of its own kind",
    "gpt_oss": "attention sinks",
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba", "falcon_h1", "jamba", "qwen3_next", "rwkv"), _RECURRENT),
}
