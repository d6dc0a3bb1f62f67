"""The options of `llmconv neuron`."""

from typing import ClassVar, Literal

from pydantic import Field

from llmconv.options import DEFAULT_LENGTH, MAX_BATCH, MAX_LENGTH, Options


class NeuronOptions(Options):
    """Convert MODEL, a folder or a Hub id, for AWS Neuron's transformers-neuronx."""

    title = "AWS Neuron"
    levels = ("emulator", "graph", "device")
    own_keywords: ClassVar = {"dtype": "amp", "max_length": "n_positions"}
    always_shown = ("batch_size",)
    environment = "transformers-neuronx"

    target: Literal["neuron"] = "neuron"
    max_length: int = Field(  # the library cannot build graphs for a single position
        DEFAULT_LENGTH, ge=2, le=MAX_LENGTH, description=Options.model_fields["max_length"].description
    )
    batch_size: int = Field(1, ge=1, le=MAX_BATCH, description="The batch size to build graphs for.  [default: 1]")
    keep_architecture: bool = Field(False, description="Write GPT-J for GPTJForSampling, and not as GPT-NeoX.")
    format: Literal["split", "safetensors"] = Field("split", description="How weights are stored.  [default: split]")
    compile: bool = Field(False, description="Compile with AWS's compiler, and keep the graphs in the artifact.")
    instance: str | None = Field(None, description="Fit the degree and memory to an instance, such as inf2.24xlarge.")

    @property
    def compiled(self) -> bool:
        return self.compile


OPTIONS = NeuronOptions
