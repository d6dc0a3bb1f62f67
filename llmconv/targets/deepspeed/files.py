"""DeepSpeed's tensor-parallel checkpoint layout (module_inject/replace_module.py), read one rank at a time."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from llmconv.convert.plan import Name, Plan
from llmconv.emulation.files import CONFIG, ArtifactFiles, as_artifact_error, read_artifact_spec
from llmconv.errors import ArtifactError
from llmconv.numerics import TORCH_DTYPES
from llmconv.options import Options
from llmconv.policies import get_policy
from llmconv.policies.model import Lazy
from llmconv.policies.policy import Policy
from llmconv.policies.roles import (
    Shape,
    get_role_place,
    layer_shapes,
)
from llmconv.policies.spec import Spec
from llmconv.report import Finding
from llmconv.source.files import read_json
from llmconv.source.weights.tensors import StoredTensor, open_weights
from llmconv.targets.deepspeed.limits import kernel_spec

UPSTREAM_JSON = "ds_inference_config.json"
NON_TP = "non-tp.pt"
QKV_BIAS = "attention.attn_qkvb"
HEAD_NORMS = ("q_norm", "k_norm")


def part_name(rank: int, layer: int) -> str:
    """Returns the name of the file that stores one layer of one rank."""
    return f"tp_{rank:02}_{layer:02}.pt"


def rank_shapes(spec: Spec, tp_size: int) -> dict[str, Shape]:
    """Returns the shape of each parameter of a layer on one rank. Matrices are [in, out].

    The kernels need a LayerNorm's weight and bias, and an ungated MLP's biases, so these are always included.
    """
    hidden, intermediate = spec.hidden, spec.intermediate // tp_size
    qkv = spec.qkv_width // tp_size
    two_norms, layer_norm = spec.residual_layout != "parallel-shared-norm", spec.norm == "layer"
    parameters: dict[str, tuple[Shape, bool]] = {
        "norm_w": ((hidden,), True),
        "norm_b": ((hidden,), layer_norm),
        "attention.attn_qkvw": ((hidden, qkv), True),
        QKV_BIAS: ((qkv,), "qkv" in spec.biases),
        "attention.attn_ow": ((spec.attention_width // tp_size, hidden), True),
        "attention.attn_ob": ((hidden,), "o" in spec.biases or (layer_norm and two_norms)),
        "mlp.attn_nw": ((hidden,), two_norms),
        "mlp.attn_nb": ((hidden,), two_norms and layer_norm),
        "mlp.inter_w": ((hidden, intermediate * (2 if spec.gated else 1)), True),
        "mlp.inter_b": ((intermediate,), not spec.gated),
        "mlp.output_w": ((intermediate, hidden), True),
        "mlp.output_b": ((hidden,), not spec.gated),
    }
    return {name: shape for name, (shape, present) in parameters.items() if present}


def list_extra_roles(policy: Policy, spec: Spec) -> dict[str, str]:
    """Returns the Hugging Face name of each role in a layer for which DeepSpeed has no parameter.

    Every rank stores these tensors unsharded.
    """
    modules = {mapping.part: mapping.module for mapping in policy.layer}
    roles = (role.partition(".") for role in layer_shapes(spec))
    return {f"{part}.{leaf}": f"{modules[part]}.{leaf}" for part, _, leaf in roles if part in HEAD_NORMS}


class DeepSpeedFiles(ArtifactFiles):
    """An artifact's non-layer weights and each rank's layers, cast to its dtype."""

    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder, options)
        with as_artifact_error():
            raw = read_json(folder / CONFIG)
            spec = kernel_spec(read_artifact_spec(raw, folder / CONFIG), options.tp_size)
        # gelu.cu computes exact GELU in a gated MLP, and the tanh approximation in any other MLP.
        gelu = "gelu_erf" if spec.gated else "gelu_tanh"
        self.spec = replace(spec, activation=gelu) if spec.activation in ("gelu_erf", "gelu_tanh") else spec
        self.model_type: str = raw["model_type"]
        self.policy = get_policy(self.model_type)
        self._indexes: dict[int | None, dict[str, StoredTensor]] = {}

    def index(self, rank: int | None) -> dict[str, StoredTensor]:
        if rank not in self._indexes:
            tensors: dict[str, StoredTensor] = {}
            for path in sorted(self.folder.glob(NON_TP if rank is None else f"tp_{rank:02}_*.pt")):
                with as_artifact_error():
                    found = open_weights(path)
                for key in found.keys() & tensors.keys():
                    message = (
                        f"The tensor {key} is in both {tensors[key].path.name} and {path.name}, but must be in only "
                        "one file. Convert the model again."
                    )
                    raise ArtifactError("duplicate-tensor", message)
                tensors |= found
            self._indexes[rank] = tensors
        return self._indexes[rank]

    def non_layer(self, stage: str | None = None) -> dict[str, Tensor]:
        """Returns the weights outside the layers by role. `stage` selects only the "embedding" or the "head" stage."""
        expected = self.policy.expected(self.spec)

        def find(key: str) -> Lazy:
            placeholder = expected[key].value
            return Lazy.stored(
                key, placeholder.shape, placeholder.dtype, lambda: self.read(Name(key), placeholder.shape)
            )

        roles = self.policy.read_non_layer(self.spec, find).items()
        return {
            role: lazy.load(torch.float32) for role, lazy in roles if stage in (None, get_role_place(role, None).stage)
        }

    def layer(self, rank: int, index: int) -> dict[str, Tensor]:
        """Returns one rank's layer under DeepSpeed's names, including any QKV bias that key centering added.

        A tensor for which DeepSpeed has no name is returned under its role.
        """
        prefix, shapes = self.policy.layer_prefix(index), rank_shapes(self.spec, self.options.tp_size)
        if prefix + QKV_BIAS in self.index(rank):
            shapes[QKV_BIAS] = shapes["attention.attn_qkvw"][1:]
        tensors = {name: self.read(Name(prefix + name, rank), shape) for name, shape in shapes.items()}
        for role, name in list_extra_roles(self.policy, self.spec).items():
            tensors[role] = self.read(Name(prefix + name, rank), (self.spec.head_dim,))
        return tensors

    def loader_findings(self, plan: Plan, external: bool) -> Iterator[Finding]:
        path = self.folder / UPSTREAM_JSON
        try:
            found = json.loads(path.read_bytes()) if path.exists() else None
        except (ValueError, RecursionError):
            found = "not JSON"  # differs from any planned document, and from None
        if found != plan.documents.get(UPSTREAM_JSON):
            message = (
                f"{UPSTREAM_JSON} does not match the artifact's weight files and options. Convert the model again."
            )
            yield Finding(code="stock-config-differs", severity="error", message=message, check="structure")

    def _cast_as_loader_does(self, name: Name, tensor: Tensor) -> Tensor:
        return tensor.to(TORCH_DTYPES[self.options.dtype])
