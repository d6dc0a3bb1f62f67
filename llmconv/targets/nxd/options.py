"""The options of `llmconv nxd`."""

from typing import Literal

from pydantic import Field

from llmconv.options import DEFAULT_LENGTH, MAX_BATCH, MAX_LENGTH, Options


class NxdOptions(Options):
    """Convert MODEL, a folder or a Hub id, for AWS Neuron's NxD Inference, alone or under vLLM."""

    title = "NxD Inference"
    levels = ("emulator", "graph", "device")
    always_shown = ("batch_size",)
    environment = "neuronx-distributed-inference"

    target: Literal["nxd"] = "nxd"
    max_length: int = Field(  # the library takes a prompt graph of one position for the decoding graph
        DEFAULT_LENGTH, ge=2, le=MAX_LENGTH, description=Options.model_fields["max_length"].description
    )
    batch_size: int = Field(1, ge=1, le=MAX_BATCH, description="The batch size to build graphs for.  [default: 1]")
    compile: bool = Field(False, description="Compile with AWS's compiler, and keep the graphs in the artifact.")
    instance: str | None = Field(None, description="Fit the degree and memory to an instance, such as trn2.48xlarge.")

    @property
    def compiled(self) -> bool:
        return self.compile


OPTIONS = NxdOptions
