"""What a model is, and which targets, degrees and instances it fits."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from math import lcm, prod
from pathlib import Path
from typing import Any

from llmconv.convert import deepspeed, neuron, neuron_limits
from llmconv.dtypes import TORCH_DTYPES, short_name
from llmconv.errors import InputError, UnsupportedError
from llmconv.options import Dtype, Options, parse_dtype
from llmconv.pipeline.choices import default_length
from llmconv.policies import MODEL_TYPES
from llmconv.policies.binding import open_source
from llmconv.policies.spec import Spec
from llmconv.runtimes.deepspeed.bounds import workspace_bytes
from llmconv.runtimes.deepspeed.files import rank_shapes
from llmconv.runtimes.files import CONFIG, spec_of
from llmconv.runtimes.neuron.instances import INSTANCES, choose_degree, core_bytes
from llmconv.source.checkpoint import WEIGHT_FILES
from llmconv.source.config import check_model_kind, read_json
from llmconv.source.location import locate
from llmconv.source.shards import read_index


def inspect_model(model: str, revision: str | None) -> dict[str, Any]:
    location, dtype = locate(model, revision), None
    stored: dict[str, Any] = {"dtypes": None, "dropped": None}
    if location.commit and not _downloaded(location.folder):
        path = location.folder / CONFIG
        raw = read_json(path)
        check_model_kind(raw, path, MODEL_TYPES)
        model_type, spec = raw["model_type"], spec_of(raw, path)
        with suppress(InputError):
            dtype = parse_dtype(raw.get("dtype") or raw.get("torch_dtype"))
    else:
        source = open_source(model, revision, headers_only=True)
        model_type, spec = source.model_type, source.model.spec
        weights = [tensor for key, tensor in source.checkpoint.tensors.items() if key not in source.dropped]
        stored = {"dtypes": Counter(short_name(tensor.dtype) for tensor in weights), "dropped": source.dropped}
        with suppress(InputError):
            dtype = source.stored_dtype()
    described = ("layers", "hidden", "heads", "kv_heads", "vocab", "max_positions", "positions", "activation", "tied")
    return {
        "model_type": model_type,
        "parameters": spec.parameters(),
        "dtype": dtype,
        **stored,
        **{name: getattr(spec, name) for name in described},
        "qkv_bias": "qkv" in spec.biases,
        "windows": list(spec.windows),
        "targets": {"neuron": _neuron(model_type, spec, dtype or "f32"), "deepspeed": _deepspeed(spec, dtype or "f32")},
    }


def _downloaded(folder: Path) -> bool:
    entry = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    shards = read_index(entry).values() if entry and entry.suffix == ".json" else ()
    return entry is not None and all((folder / name).exists() for name in shards)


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
    sizes = {degree: core_bytes(spec, dtype, default_length(longest), 1, degree) for degree in degrees}
    return _fit(sizes, longest) | {"runtime_class": entry.name, "instances": instances}


def _deepspeed(spec: Spec, dtype: Dtype) -> dict[str, Any]:
    try:
        deepspeed.refuse_what_kernels_lack(spec)
    except UnsupportedError as error:
        return {"fits": False, "reason": error.message}
    longest, sizes = deepspeed.longest(spec), {}
    for degree in deepspeed.degrees(spec):
        # Every rank holds the embedding and the head whole. The workspace holds the KV cache.
        cut = replace(spec, kv_heads=lcm(spec.kv_heads, degree))
        layers = spec.layers * sum(map(prod, rank_shapes(cut, degree).values()))
        options = Options(target="deepspeed", degree=degree, dtype=dtype, max_length=default_length(longest))
        weights = (replace(spec, layers=0).parameters() + layers) * TORCH_DTYPES[dtype].itemsize
        sizes[degree] = weights + workspace_bytes(cut, options, 1, options.max_length)
    return _fit(sizes, longest)


def _fit(sizes: dict[int, int], longest: int | None) -> dict[str, Any]:
    """`sizes` are for one row of the default length."""
    memory = {"tokens": default_length(longest), "bytes_per_rank": sizes}
    return {"fits": True, "degrees": list(sizes), "max_length": longest, "memory": memory}
