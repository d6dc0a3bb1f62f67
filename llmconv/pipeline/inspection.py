"""What a model is, and which targets, degrees and instances it fits."""

from contextlib import suppress
from typing import Any

from llmconv.convert import deepspeed, neuron, neuron_limits
from llmconv.errors import InputError, UnsupportedError
from llmconv.options import Dtype
from llmconv.pipeline.choices import default_length
from llmconv.policies.binding import open_source
from llmconv.policies.spec import Spec
from llmconv.runtimes.neuron.instances import INSTANCES, choose_degree


def inspect_model(model: str, revision: str | None) -> dict[str, Any]:
    source = open_source(model, revision)
    spec, dtype = source.model.spec, None
    with suppress(InputError):
        dtype = source.stored_dtype()
    described = ("layers", "hidden", "heads", "kv_heads", "vocab", "max_positions", "positions", "activation", "tied")
    return {
        "model_type": source.model_type,
        "parameters": spec.parameters(),
        "dtype": dtype,
        **{name: getattr(spec, name) for name in described},
        "qkv_bias": "qkv" in spec.biases,
        "windows": list(spec.windows),
        "targets": {"neuron": _neuron(source.model_type, spec, dtype or "f32"), "deepspeed": _deepspeed(spec)},
    }


def _neuron(model_type: str, spec: Spec, dtype: Dtype) -> dict[str, Any]:
    try:
        entry = neuron_limits.choose_class(model_type, spec, keep_architecture=False)
    except UnsupportedError as error:
        return {"fits": False, "reason": error.message}

    def computable(degree: int) -> bool:
        return not neuron_limits.degree_obstacle(entry, spec, degree)

    longest, instances = neuron_limits.longest(entry, spec), {}
    for name in INSTANCES:
        with suppress(UnsupportedError):
            instances[name] = choose_degree(name, spec, dtype, default_length(longest), 1, None, computable)
    degrees = list(filter(computable, neuron.DEGREES))
    return {
        "fits": True,
        "runtime_class": entry.name,
        "degrees": degrees,
        "max_length": longest,
        "instances": instances,
    }


def _deepspeed(spec: Spec) -> dict[str, Any]:
    try:
        deepspeed.refuse_what_kernels_lack(spec)
    except UnsupportedError as error:
        return {"fits": False, "reason": error.message}
    return {"fits": True, "degrees": deepspeed.degrees(spec), "max_length": deepspeed.longest(spec)}
