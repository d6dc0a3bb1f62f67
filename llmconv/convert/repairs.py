"""Rewrites that are applied only when a check calls for them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError
from torch import Tensor

from llmconv.convert.rewrites import Rewritten, by_rows, centred
from llmconv.errors import ArtifactError
from llmconv.policies.model import Lazy, Model, Roles
from llmconv.policies.spec import Spec
from llmconv.report import Rewrite

REPAIRS_FILE = "llmconv-repairs.json"


class Repairs(BaseModel):
    """All that is needed to replay the repairs from the source. The artifact keeps it."""

    model_config = ConfigDict(frozen=True)

    key_means: list[list[FiniteFloat]] | None = None  # for each layer and K channel; zero on the rotary channels
    centre_head: bool = False

    def __bool__(self) -> bool:
        return self.key_means is not None or self.centre_head

    def documents(self) -> dict[str, object]:
        """The file that records the repairs, by its path, or nothing if there are none."""
        return {REPAIRS_FILE: self.model_dump()} if self else {}


def read_repairs(folder: Path) -> Repairs:
    """The repairs that an artifact records."""
    path = folder / REPAIRS_FILE
    try:
        return Repairs.model_validate_json(path.read_bytes()) if path.exists() else Repairs()
    except ValidationError as error:
        raise ArtifactError("unloadable", f"{path} is damaged. Convert the model again.") from error


def non_rotary_channels(spec: Spec) -> Tensor:
    """Which of a layer's K channels reach the scores as they are, so that centring them is exact.

    Those are the ones that rotary leaves alone, and none at all behind a key norm or a clip.
    """
    altered = spec.head_dim if spec.qk_norm or spec.qkv_clip else spec.rotary.dim if spec.rotary else 0
    return (torch.arange(spec.head_dim) >= altered).repeat(spec.kv_heads)


def repaired(model: Model, repairs: Repairs) -> Rewritten:
    """Applies the repairs to the model."""
    rewrites = []
    if repairs.key_means is not None:
        non_rotary = non_rotary_channels(model.spec)
        if [len(means) for means in repairs.key_means] != [len(non_rotary)] * model.spec.layers:
            raise ArtifactError("unloadable", f"{REPAIRS_FILE} does not fit this source. Check --source.")
        means = torch.tensor(repairs.key_means) * non_rotary
        model = replace(model, layers=list(map(_centred_keys, model.layers, means)))
        why = (
            "Each head's mean key is subtracted from the K bias, to keep attention scores small. "
            "Every score of a query moves by the same amount, which softmax does not see."
        )
        rewrites.append(Rewrite(name="centre-keys", description=why))
    if repairs.centre_head:
        model = replace(model, non_layer=model.non_layer | {"head.weight": centred(model.non_layer["head.weight"], 0)})
        why = (
            "The mean row is subtracted from the output head, to keep logits small. Probabilities are unchanged, but "
            "raw logits are not: all of a token's logits move by the same amount."
        )
        rewrites.append(Rewrite(name="centre-head", description=why))
    return model, rewrites


def _centred_keys(roles: Roles, means: Tensor) -> Roles:
    weights = {part: roles[f"{part}.weight"] for part in "qkv"}
    roles = {f"{part}.bias": Lazy.filled(lazy.shape[:1], 0, lazy.dtype) for part, lazy in weights.items()} | roles
    return roles | {"k.bias": by_rows(roles["k.bias"], lambda _: partial(_less, means))}


def _less(means: Tensor, block: Tensor, rows: slice) -> Tensor:
    return block - means[rows]
