"""EC2 instances with Neuron cores, and what fits on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from llmconv.dtypes import TORCH_DTYPES
from llmconv.errors import InputError, UnsupportedError
from llmconv.options import Dtype
from llmconv.policies.spec import Spec

GIB = 2**30
CORE_BYTES = 16 * GIB
USABLE_BYTES = CORE_BYTES - GIB  # the rest is left for the graphs and their activations
CORES_PER_CHIP = 2


@dataclass(frozen=True)
class Instance:
    cores: int
    degrees: tuple[int, ...]  # those that the chips' links allow, by AWS's developer guide
    disputed: tuple[int, ...] = ()  # listed by AWS's calculator alone: accepted, but never picked


INSTANCES = {
    "inf2.xlarge": Instance(2, (1, 2)),
    "inf2.8xlarge": Instance(2, (1, 2)),
    "inf2.24xlarge": Instance(12, (1, 2, 4, 8), (12,)),
    "inf2.48xlarge": Instance(24, (1, 2, 4, 8, 24), (12,)),
    "trn1.2xlarge": Instance(2, (1, 2)),
    "trn1.32xlarge": Instance(32, (1, 2, 8, 32)),
    "trn1n.32xlarge": Instance(32, (1, 2, 8, 32)),
}


def core_bytes(spec: Spec, dtype: Dtype, max_length: int, batch_size: int, degree: int) -> int:
    """One core's share of the weights and the KV cache. The embeddings stay on the host."""
    heads = math.ceil(spec.heads / degree)
    if spec.kv_heads % degree == 0:
        kv_heads = spec.kv_heads // degree
    elif degree % spec.kv_heads == 0 or heads * spec.kv_heads == spec.heads:
        kv_heads = 1
    else:  # each query head gets a copy of its KV head (utils.py, get_qkv_padding)
        kv_heads = heads
    attention = 2 * (heads + kv_heads) * spec.head_dim * spec.hidden
    mlp = (3 if spec.gated else 2) * math.ceil(spec.intermediate * (spec.experts or 1) / degree) * spec.hidden
    cache = 2 * max_length * batch_size * kv_heads * spec.head_dim
    head = math.ceil(spec.vocab / degree) * spec.hidden
    return (spec.layers * (attention + mlp + cache) + head) * TORCH_DTYPES[dtype].itemsize


def choose_degree(
    name: str,
    spec: Spec,
    dtype: Dtype,
    max_length: int,
    batch_size: int,
    degree: int | None,
    computable: Callable[[int], bool],
) -> int:
    """Check `degree` against the instance. Without one, pick the largest that fits and needs no padded heads."""
    if name not in INSTANCES:
        raise InputError("bad-option", f"'{name}' is not a Neuron instance type. Use one of {', '.join(INSTANCES)}.")

    def need(candidate: int) -> int:
        return core_bytes(spec, dtype, max_length, batch_size, candidate)

    def fitting(instance: Instance) -> list[int]:
        return [each for each in instance.degrees if need(each) <= USABLE_BYTES and computable(each)]

    def shortage(candidate: int) -> str:
        return (
            f"at --tp {candidate} the weights and the KV cache take {need(candidate) / GIB:.1f} GiB of each core, "
            f"which has room for {USABLE_BYTES // GIB}"
        )

    instance = INSTANCES[name]
    fits, allowed = fitting(instance), sorted(instance.degrees + instance.disputed)
    if degree is None:
        if fits:
            return max((each for each in fits if spec.heads % each == 0), default=fits[0])
        possible = [each for each in instance.degrees if computable(each)]
        cause = shortage(possible[-1]) if possible else "the library cannot compute this model at any of its degrees"
    elif degree not in allowed:
        cause = f"--tp {degree} is not among its degrees, {', '.join(map(str, allowed))}"
    elif need(degree) > USABLE_BYTES:
        cause = shortage(degree)
    else:
        return degree

    others = [f"{other} (--tp {found[0]})" for other, each in INSTANCES.items() if (found := fitting(each))]
    smaller = "lower --n-positions or --batch-size" + (", or use --amp bf16" if dtype == "f32" else "")
    if fits:
        remedy = f"Use --tp {' or '.join(map(str, fits))}."
    elif others:
        remedy = f"It fits {', '.join(others)}. Or {smaller}."
    else:
        remedy = f"It fits no instance as it is: {smaller}."
    raise UnsupportedError("instance-mismatch", f"The model does not fit {name}: {cause}. {remedy}")
