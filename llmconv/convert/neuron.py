"""The Neuron target: a checkpoint for transformers-neuronx. Its tensors are whole; the library cuts them on loading."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from llmconv.convert import rewrites
from llmconv.convert.neuron_config import neuron_config
from llmconv.convert.neuron_limits import choose_class, degree_obstacle, longest, refusal
from llmconv.convert.plan import Output, Plan, WeightFile
from llmconv.convert.repairs import Repairs, repaired
from llmconv.dtypes import TORCH_DTYPES
from llmconv.options import Options
from llmconv.policies import policy_for
from llmconv.policies.binding import Source
from llmconv.policies.model import Model
from llmconv.policies.spec import is_linear, place_of
from llmconv.report import Finding, Rewrite
from llmconv.runtimes.files import CONFIG, Name
from llmconv.runtimes.neuron.classes import NeuronClass
from llmconv.runtimes.neuron.files import SAFETENSORS_INDEX, SPLIT, SPLIT_MAP
from llmconv.runtimes.neuron.recipe import recipe_for

DEGREES = (1, 2, 4, 8, 12, 16, 24, 32)  # suggested; AWS's instances have up to 32 cores


def plan_neuron(source: Source, options: Options, repairs: Repairs) -> Plan:
    model = source.model
    entry = choose_class(source.model_type, model.spec, options.keep_architecture)
    if reason := degree_obstacle(entry, model.spec, options.degree):
        fitting = [str(degree) for degree in DEGREES if not degree_obstacle(entry, model.spec, degree)]
        raise refusal(f"--tp {options.degree} will not do: {reason}", f"Use --tp {', '.join(fitting)}.")
    limit = longest(entry, model.spec)
    if limit and options.max_length > limit:
        windowed = limit != model.spec.max_positions
        cause = f"{entry.name} has no local attention, and this model's window is" if windowed else "The model has"
        raise refusal(
            f"{cause} {limit} positions, so --n-positions {options.max_length} is too many.",
            f"Use --n-positions {limit} or less" + (", or `llmconv deepspeed`." if windowed else "."),
        )

    applied: list[Rewrite] = []

    def apply(result: rewrites.Rewritten) -> Model:
        applied.extend(result[1])
        return result[0]

    if model.spec.wiring != entry.wiring:
        model = apply(rewrites.gptj_as_neox(model))
    elif source.model_type != entry.model_type:
        why = f"The library has no class for {source.model_type}, so the tensors take {entry.model_type}'s names."
        applied.append(Rewrite(name=f"{source.model_type}-as-{entry.model_type}".replace("_", "-"), description=why))
    if not entry.windows:
        model = apply(rewrites.drop_windows(model, options.max_length))
    model = apply(rewrites.fold_scales(model))
    model = apply(rewrites.fill_slots(model, entry.biases))
    model = apply(repaired(model, repairs))

    plan = plan_as_it_is(model, entry.model_type, entry, options)
    config = neuron_config(entry, model.spec, options, source.checkpoint.config)
    return replace(plan, rewrites=applied, documents={CONFIG: config} | plan.documents | repairs.documents())


def plan_as_it_is(model: Model, model_type: str, entry: NeuronClass, options: Options) -> Plan:
    """The model under a family's own names, with nothing refused: what the vendor's recipe would write."""
    outputs = []
    for key, role, layer, value in policy_for(model_type).entries(model):
        kept = value.dtype if value.dtype in TORCH_DTYPES.values() else torch.float32
        dtype = TORCH_DTYPES[options.dtype] if is_linear(role) else kept  # the library holds the rest in f32
        outputs.append(Output(Name(key), place_of(role, layer), value, dtype))
    weights, documents = _split(outputs) if options.format == "split" else _sharded(outputs)
    recipe = recipe_for(entry, model.spec, options)
    return Plan(
        options=options,
        spec=model.spec,
        runtime_class=entry.name,
        rewrites=[],
        findings=[GPTJ_MASK] * (entry.model_type == "gptj") + [NO_INSTANCE] * (options.degree > max(DEGREES)),
        weights=weights,
        documents=documents,
        limits=recipe.limits(),
        load_lines=recipe.lines,
    )


GPTJ_MASK = Finding(
    code="gptj-mask",
    severity="warning",
    message="As written, GPTJForSampling's attention mask lets each token see only the first one, and what AWS's "
    "compiler makes of that is unknown. It was checked with the mask as intended, so only `--check device` can clear "
    "it. `llmconv neuron` without --keep-architecture writes GPT-J for GPTNeoXForSampling, whose mask is right.",
)
NO_INSTANCE = Finding(
    code="no-instance",
    severity="warning",
    message=f"No Neuron instance has more than {max(DEGREES)} cores. Lower --tp.",
)


def _split(outputs: list[Output]) -> tuple[list[WeightFile], dict[str, Any]]:
    """module.py's save_split: one file for each tensor, numbered in state-dict order."""
    names = {output.name.key: f"p{index}.{output.name.key}" for index, output in enumerate(outputs)}
    files = [WeightFile(f"{SPLIT}/{names[output.name.key]}", "tensor", [output]) for output in outputs]
    return files, {f"{SPLIT}/{SPLIT_MAP}": names}


def _sharded(outputs: list[Output]) -> tuple[list[WeightFile], dict[str, Any]]:
    """A shard for each layer, so that writing holds one layer."""
    shards = [list(group) for _, group in groupby(outputs, lambda output: output.place.layer)]
    files = [
        WeightFile(f"model-{number:05}-of-{len(shards):05}.safetensors", "safetensors", shard)
        for number, shard in enumerate(shards, 1)
    ]
    weight_map = {output.name.key: file.path for file in files for output in file.outputs}
    index = {"metadata": {"total_size": sum(output.size for output in outputs)}, "weight_map": weight_map}
    return files, {SAFETENSORS_INDEX: index}
