"""Opens the models that the `hf` check compares. Each reads its weights from the files, one stage at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmconv.adapters.merge import remove_adapter
from llmconv.convert.plan import Name
from llmconv.emulation.files import ArtifactFiles, as_artifact_error
from llmconv.numerics import TORCH_DTYPES
from llmconv.reference.adapting import register_lora_hooks
from llmconv.reference.stepping import StreamedModel
from llmconv.report import Finding
from llmconv.source.pretrained import from_pretrained
from llmconv.source.weights.tensors import open_weights
from llmconv.validate.external_quantized import is_quantized_folder, open_decoded_folder
from llmconv.validate.huggingface.quantized import QuantizedArtifact
from llmconv.validate.quantization import DecodedSource
from llmconv.validate.request import ArtifactUnderTest

# On the meta device, the loader matches, converts and ties every tensor as usual, but keeps no values.
LOADER_ARGUMENTS: dict[str, Any] = {
    "device_map": "meta",
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "use_kernels": False,
}

OpenModel = Callable[..., StreamedModel]  # takes the `device` and the `cache` of a `StreamedModel`


@dataclass(frozen=True)
class Models:
    """The models of a `Comparison`, which describes them."""

    source: StreamedModel
    exact: StreamedModel | None
    artifact: StreamedModel
    base: StreamedModel | None
    decoded: StreamedModel | None


class LoadedArtifact:
    """A folder that transformers' loader accepts. The constructor raises `ArtifactError` if the loader does not."""

    def __init__(self, tested: ArtifactUnderTest, files: ArtifactFiles, matching: set[Name]) -> None:
        self._tested, self._files, self._matching = tested, files, matching
        self.findings: list[Finding] = []
        self._open_exact: OpenModel
        self._open_artifact: OpenModel
        if tested.plan.quantization:
            self.findings = files.check_loading(**LOADER_ARGUMENTS)
            quantized = QuantizedArtifact(tested, files)
            self._open_exact = partial(quantized.open_unrounded, matching)
            self._open_artifact = quantized.open_as_served
        elif is_quantized_folder(tested):
            assert tested.external is not None and tested.external.quantized is not None
            self._open_exact = partial(self._open_unrounded, tested.external.quantized.config)
            self._open_artifact = partial(open_decoded_folder, tested)
        else:
            external = tested.external is not None
            dtype = TORCH_DTYPES[tested.plan.options.dtype] if external else "auto"
            with as_artifact_error():
                loaded = from_pretrained(tested.folder, external, dtype=dtype, **LOADER_ARGUMENTS)
            self._open_exact = partial(self._open_unrounded, loaded.config)
            self._open_artifact = partial(self._open_as_loaded, loaded)

    def open_models(self, **options: Any) -> Models:
        """Returns the models to compare. `options` are the `device` and the `cache` of a `StreamedModel`."""
        checkpoint, quantization = self._tested.source.checkpoint.reference, self._tested.plan.quantization
        source = StreamedModel(checkpoint.config, checkpoint.tensors, checkpoint.read, **options)
        register_lora_hooks(source.model, checkpoint)
        exact, base, decoded = self._open_exact(**options), None, None
        if checkpoint.adapter:
            base = StreamedModel(checkpoint.config, checkpoint.tensors, remove_adapter(checkpoint).read, **options)
        if quantization:
            decoded_source = DecodedSource(self._tested.source.checkpoint, quantization)
            decoded = decoded_source.open(checkpoint.config, torch.float32, with_activations=False, **options)
        # The structure check does not show this: it compares the files with the plan, and the plan may be wrong.
        is_source = base is None and decoded is None and exact.is_identical(source)
        return Models(source, None if is_source else exact, self._open_artifact(**options), base, decoded)

    def _open_as_loaded(self, loaded: Any, **options: Any) -> StreamedModel:
        """Returns the artifact with the config and the dtypes of the `loaded` model, and the values in its files."""
        tensors = self._files.index(None)
        if self._tested.external:  # its index has keys that llmconv has cleaned up, which the loader does not see
            paths = sorted({part.path for tensor in tensors.values() for part in tensor.parts})
            with as_artifact_error():
                tensors = {key: tensor for path in paths for key, tensor in open_weights(path).items()}
        dtypes = {name: tensor.dtype for name, tensor in loaded.state_dict().items()}
        config = loaded.config
        return StreamedModel(
            config, tensors, lambda key: self._files.read_stored(tensors[key]), config.dtype, dtypes=dtypes, **options
        )

    def _open_unrounded(self, config: Any, **options: Any) -> StreamedModel:
        """Returns the artifact in fp32. A tensor that matches the plan is read from the plan, before rounding."""
        planned = {each.name.key: each.value for each in self._tested.plan.outputs() if each.name in self._matching}
        tensors = self._files.index(None)

        def read(key: str) -> Tensor:
            return planned[key].load(torch.float32) if key in planned else self._files.read_stored(tensors[key])

        return StreamedModel(config, tensors, read, **options)
