"""How an artifact is loaded: one recipe for the worker, the emulator and the artifact's README."""

from dataclasses import dataclass
from typing import Any

from llmconv.options import Options
from llmconv.policies.spec import Spec
from llmconv.runtimes.neuron.classes import NeuronClass, token_buckets


@dataclass(frozen=True)
class Recipe:
    model_class: NeuronClass
    arguments: dict[str, Any]  # for from_pretrained
    prompt_buckets: list[int]  # the lengths of the prompt graphs; any excess goes token by token
    left_padding: bool  # whether start_ids is honoured

    def lines(self, folder: str) -> str:
        """Python that loads the artifact in `folder` as `model`."""
        arguments = "".join(f", {name}={value!r}" for name, value in self.arguments.items())
        return (
            f"from transformers_neuronx.{self.model_class.module} import {self.model_class.name}\n"
            f"model = {self.model_class.name}.from_pretrained({folder!r}{arguments})\n"
            "model.to_neuron()\n"
        )

    def limits(self) -> list[str]:
        """The library's traps that no argument avoids."""
        return [] if self.left_padding else ["Do not left-pad prompts: the library ignores the padding."]


def recipe_for(model_class: NeuronClass, spec: Spec, options: Options) -> Recipe:
    arguments: dict[str, Any] = {
        "tp_degree": options.degree,
        "amp": options.dtype,
        "n_positions": options.max_length,
        "batch_size": options.batch_size,
    }
    buckets = [size // 2 for size in token_buckets(options.max_length)] if model_class.prompt_graph else []
    if model_class.model_type == "gpt2":
        arguments["prompt_batch_size"] = options.batch_size
        buckets = [options.max_length]
    window = spec.windows[0]
    if window and buckets and buckets[-1] > window:
        # The prompt graph sees one token more than the window (sparse_attn_utils.py).
        buckets = arguments["context_length_estimate"] = [size for size in buckets if size < window] + [window]
    return Recipe(model_class, arguments, buckets, options.batch_size > 1 and model_class.model_type != "gptj")
