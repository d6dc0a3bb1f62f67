"""The library's model classes, and what each one's graphs compute. File names are in transformers-neuronx."""

from dataclasses import dataclass

LAYER_NORM_EPS = 1e-5  # hlo.py, batch_norm: the config's value is never read
SMALLEST_BUCKET = 128  # bucket.py


@dataclass(frozen=True, kw_only=True)
class NeuronClass:
    name: str
    model_type: str
    module: str  # under transformers_neuronx
    architecture: str  # transformers' class for the same files
    norm: str = "layer"
    positions: str
    wiring: str = "sequential"
    biases: frozenset[str] = frozenset({"qkv", "o", "mlp"})  # each is required, and no other has a slot
    activations: tuple[str, ...] = ("gelu_tanh",)  # where there is only one, the config's is ignored
    rope_scalings: tuple[str, ...] = ()
    windows: bool = False
    experts: bool = False
    pads: bool = True  # pads heads and MLP units up to a multiple of the degree
    prompt_graph: bool = True  # otherwise prompts go through the one-token graph
    half_softmax: bool = True  # the prompt graph's softmax runs at amp


_LLAMA_LIKE: dict = {"norm": "rms", "positions": "rotary", "biases": frozenset(), "activations": ("silu",)}

CLASSES = {
    entry.model_type: entry
    for entry in (
        NeuronClass(
            name="GPT2ForSamplingWithContextBroadcasting",
            model_type="gpt2",
            module="gpt2.model",
            architecture="GPT2LMHeadModel",
            positions="learned",
            half_softmax=False,
        ),
        NeuronClass(
            name="GPTNeoXForSampling",
            model_type="gpt_neox",
            module="gptneox.model",
            architecture="GPTNeoXForCausalLM",
            positions="rotary",
            wiring="parallel",
            pads=False,
            prompt_graph=False,
        ),
        NeuronClass(
            name="GPTJForSampling",
            model_type="gptj",
            module="gptj.model",
            architecture="GPTJForCausalLM",
            positions="rotary",
            wiring="parallel-shared-norm",
            biases=frozenset({"mlp", "head"}),
            activations=("gelu_tanh", "relu", "silu"),
            pads=False,
            prompt_graph=False,
        ),
        NeuronClass(
            name="OPTForSampling",
            model_type="opt",
            module="opt.model",
            architecture="OPTForCausalLM",
            positions="learned",
            activations=("gelu_tanh", "relu", "silu"),
            half_softmax=False,
        ),
        NeuronClass(
            name="BloomForSampling",
            model_type="bloom",
            module="bloom.model",
            architecture="BloomForCausalLM",
            positions="alibi",
        ),
        NeuronClass(
            name="LlamaForSampling",
            model_type="llama",
            module="llama.model",
            architecture="LlamaForCausalLM",
            rope_scalings=("linear", "llama3"),
            **_LLAMA_LIKE,
        ),
        NeuronClass(
            name="MistralForSampling",
            model_type="mistral",
            module="mistral.model",
            architecture="MistralForCausalLM",
            rope_scalings=("linear",),
            windows=True,
            **_LLAMA_LIKE,
        ),
        NeuronClass(
            name="MixtralForSampling",
            model_type="mixtral",
            module="mixtral.model",
            architecture="MixtralForCausalLM",
            windows=True,
            experts=True,
            **_LLAMA_LIKE,
        ),
    )
}


def token_buckets(n_positions: int) -> list[int]:
    """The cache lengths for which the library builds a one-token graph."""
    powers = (SMALLEST_BUCKET << shift for shift in range(n_positions.bit_length()))
    return [size for size in powers if size < n_positions] + [n_positions]
