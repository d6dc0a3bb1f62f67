from dataclasses import replace

from llmconv.options import Options
from llmconv.policies.spec import Spec


def llama(layers, hidden, heads, kv_heads, intermediate):
    return Spec(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=hidden // heads,
        intermediate=intermediate,
        vocab=32000,
        max_positions=4096,
        norm="rms",
        eps=1e-5,
        activation="silu",
        positions="rotary",
        scales=(1.0,) * layers,
        windows=(None,) * layers,
        biases=frozenset(),
        gated=True,
        tied=False,
    )


SMALL = llama(2, 64, 8, 4, 192)
LLAMA_7B = llama(32, 4096, 32, 32, 11008)
LLAMA_70B = llama(80, 8192, 64, 8, 28672)


def windowed(size):
    return replace(SMALL, windows=(size,) * SMALL.layers)


def options(**changes):
    return Options(**{"target": "neuron", "degree": 2, "dtype": "f16", "max_length": 160} | changes)
