"""DeepSpeed's tensor-parallel checkpoint layout (module_inject/replace_module.py), read one rank at a time."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from llmconv.dtypes import TORCH_DTYPES
from llmconv.errors import ArtifactError
from llmconv.options import Options
from llmconv.policies import policy_for
from llmconv.policies.model import Lazy
from llmconv.policies.spec import Shape, Spec, place_of
from llmconv.runtimes.files import CONFIG, ArtifactFiles, Name, artifact_faults, spec_of
from llmconv.source.config import read_json
from llmconv.source.tensors import StoredTensor, open_weights

STOCK_JSON = "ds_inference_config.json"
NON_TP = "non-tp.pt"
QKV_BIAS = "attention.attn_qkvb"


def part_name(rank: int, layer: int) -> str:
    return f"tp_{rank:02}_{layer:02}.pt"


def rank_shapes(spec: Spec, degree: int) -> dict[str, Shape]:
    """A layer's parameters on one rank. Matrices are [in, out].

    The kernels need both of a LayerNorm's vectors, and an ungated MLP's biases, so those are always there.
    """
    hidden, units = spec.hidden, spec.intermediate // degree
    qkv = (spec.heads + 2 * spec.kv_heads) * spec.head_dim // degree
    two_norms, layer_norm = spec.wiring != "parallel-shared-norm", spec.norm == "layer"
    table: dict[str, tuple[Shape, bool]] = {
        "norm_w": ((hidden,), True),
        "norm_b": ((hidden,), layer_norm),
        "attention.attn_qkvw": ((hidden, qkv), True),
        QKV_BIAS: ((qkv,), "qkv" in spec.biases),
        "attention.attn_ow": ((hidden // degree, hidden), True),
        "attention.attn_ob": ((hidden,), "o" in spec.biases or (layer_norm and two_norms)),
        "mlp.attn_nw": ((hidden,), two_norms),
        "mlp.attn_nb": ((hidden,), two_norms and layer_norm),
        "mlp.inter_w": ((hidden, units * (2 if spec.gated else 1)), True),
        "mlp.inter_b": ((units,), not spec.gated),
        "mlp.output_w": ((units, hidden), True),
        "mlp.output_b": ((hidden,), not spec.gated),
    }
    return {name: shape for name, (shape, present) in table.items() if present}


class DeepSpeedFiles(ArtifactFiles):
    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder, options)
        with artifact_faults():
            raw = read_json(folder / CONFIG)
            spec = spec_of(raw, folder / CONFIG)
        self.spec = replace(spec, activation="gelu_tanh") if spec.activation == "gelu_erf" else spec  # gelu.cu
        self.model_type: str = raw["model_type"]
        self.policy = policy_for(self.model_type)
        self._indexes: dict[int | None, dict[str, StoredTensor]] = {}

    def index(self, rank: int | None) -> dict[str, StoredTensor]:
        if rank not in self._indexes:
            tensors: dict[str, StoredTensor] = {}
            for path in sorted(self.folder.glob(NON_TP if rank is None else f"tp_{rank:02}_*.pt")):
                with artifact_faults():
                    found = open_weights(path)
                for key in found.keys() & tensors.keys():
                    message = f"{key} is in both {tensors[key].path.name} and {path.name}. Convert the model again."
                    raise ArtifactError("duplicate-tensor", message)
                tensors |= found
            self._indexes[rank] = tensors
        return self._indexes[rank]

    def ends(self, stage: str | None = None) -> dict[str, Tensor]:
        """The roles outside the layers, or only those of the embedding or the head."""
        expected = self.policy.expected(self.spec)

        def find(key: str) -> Lazy:
            blank = expected[key].value
            return Lazy.stored(key, blank.shape, blank.dtype, lambda: self.read(Name(key), blank.shape))

        roles = self.policy.read_ends(self.spec, find).items()
        return {role: lazy.load(torch.float32) for role, lazy in roles if stage in (None, place_of(role, None).stage)}

    def layer(self, rank: int, index: int) -> dict[str, Tensor]:
        """By DeepSpeed's parameter names. Centred keys give a QKV bias to a family that has none."""
        prefix, shapes = self.policy.layer_prefix(index), rank_shapes(self.spec, self.options.degree)
        if prefix + QKV_BIAS in self.index(rank):
            shapes[QKV_BIAS] = shapes["attention.attn_qkvw"][1:]
        return {name: self.read(Name(prefix + name, rank), shape) for name, shape in shapes.items()}

    def _held(self, name: Name, tensor: Tensor) -> Tensor:
        return tensor.to(TORCH_DTYPES[self.options.dtype])
