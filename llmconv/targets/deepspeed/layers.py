"""One of DeepSpeed's own layers, with the operations that it gets wrong replaced."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmconv.dtypes import TORCH_DTYPES
from llmconv.options import Options
from llmconv.policies.spec import Rotary, Spec
from llmconv.targets.deepspeed import bounds
from llmconv.targets.deepspeed.files import QKV_BIAS
from llmconv.targets.deepspeed.group import Group

Operation = Callable[..., Any]


class Rotation:
    """Rotary positions applied before the attention kernel, for the models whose own it cannot compute."""

    def __init__(self, rotary: Rotary, spec: Spec, options: Options, device: torch.device) -> None:
        channel, half = torch.arange(rotary.dim), rotary.dim // 2
        if rotary.interleaved:
            pair, partner = channel // 2, channel ^ 1
        else:
            pair, partner = channel % half, (channel + half) % rotary.dim
        angles = torch.arange(options.max_length)[:, None, None] * torch.tensor(rotary.frequencies)[pair]
        self._cos = (angles.cos() * rotary.gain).to(device)
        self._sin = (angles.sin() * rotary.gain * (channel - partner).sign()).to(device)
        self._partner = partner.to(device)
        self._head_dim, self._heads = spec.head_dim, (spec.heads + spec.kv_heads) // options.degree

    def seek(self, start: int, stop: int) -> None:
        """Selects the positions of the tokens that come next."""
        self._now = self._cos[start:stop], self._sin[start:stop]

    def before(self, attend: Operation) -> Operation:
        """Wraps the attention kernel, so that it gets rotated queries and keys."""

        def rotate_and_attend(query_key_value: Tensor, **arguments: Any) -> Any:
            cos, sin = self._now
            rotated = query_key_value.unflatten(-1, (-1, self._head_dim))[:, :, : self._heads, : cos.shape[-1]]
            torch.addcmul(rotated * cos, rotated.index_select(-1, self._partner), sin, out=rotated)
            return attend(query_key_value=query_key_value, **arguments)

        return rotate_and_attend


def build_layer(
    spec: Spec, options: Options, index: int, weights: dict[str, Tensor], group: Group, rotation: Rotation | None
) -> Any:
    """Builds DeepSpeed's layer class for one rank, fills it, and corrects its faulty operations."""
    from deepspeed.model_implementations.transformers.ds_transformer import DeepSpeedTransformerInference

    layer = DeepSpeedTransformerInference(_config(spec, options, rotation is None), mp_group=group.ranks)
    attention, mlp = layer.attention, layer.mlp
    layer.config.layer_id = index  # DeepSpeed counts the layers of every model in the process
    layer._should_allocate_workspace = False  # it would do so once, for the first batch's size
    attention.norm_factor = spec.scales[index] ** -0.5  # the kernel divides scores by its square

    if spec.wiring == "post-norm":  # its first kernel wants a bias even where it adds none
        weights = {QKV_BIAS: torch.zeros(3 * spec.hidden // options.degree)} | weights

    # Decoding is bound by the host, and nn.Module's handling of parameters, children and calls is much of that.
    # So weights are plain tensors, and operations are bound methods.
    for name, weight in weights.items():
        owner, _, leaf = name.rpartition(".")
        setattr(layer.get_submodule(owner), leaf, weight.to(group.device, TORCH_DTYPES[options.dtype]).contiguous())
    for owner in (attention, mlp):
        for name, operation in list(owner.named_children()):
            delattr(owner, name)
            setattr(owner, name, operation.forward)

    if rotation:
        attention.score_context_func = rotation.before(attention.score_context_func)
    if spec.positions == "alibi":
        attention.softmax_func = _from_head(attention.softmax_func, group.rank * spec.heads // options.degree)
    if bounds.context_is_overwritten(options.degree):
        attention.vector_matmul_func = _on_a_copy(attention.vector_matmul_func)
    if spec.norm == "rms":
        mlp.residual_add_func = _residual_once(mlp.residual_add_func, options.degree)
    if spec.wiring == "post-norm":
        del layer.layer_norm
        layer.layer_norm = _closing_norm(options.degree)
    return layer


def _config(spec: Spec, options: Options, rotary_in_kernel: bool) -> Any:
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
    from deepspeed.utils.types import ActivationFuncType, NormType

    activations = {"gelu_tanh": "GELU", "relu": "ReLU", "silu": "GATED_SILU"}
    rotary = spec.rotary if rotary_in_kernel else None
    return DeepSpeedInferenceConfig(
        hidden_size=spec.hidden,
        intermediate_size=spec.intermediate,
        heads=spec.heads,
        num_kv=spec.kv_heads,
        mp_size=options.degree,
        dtype=TORCH_DTYPES[options.dtype],
        norm_type=NormType.RMSNorm if spec.norm == "rms" else NormType.LayerNorm,
        layer_norm_eps=spec.eps,
        pre_layer_norm=spec.wiring != "post-norm",
        mlp_after_attn=not spec.wiring.startswith("parallel"),
        mlp_act_func_type=ActivationFuncType[activations[spec.activation]],
        rotary_dim=rotary.dim if rotary else -1,
        rope_theta=rotary.base if rotary else 0,
        rotate_every_two=bool(rotary and rotary.interleaved),
        rotate_half=bool(rotary and not rotary.interleaved),
        bigscience_bloom=spec.positions == "alibi",
        invert_mask=False,
        set_empty_params=True,
        return_tuple=False,
    )


def _from_head(softmax: Operation, first: int) -> Operation:
    """DeepSpeed finds a rank's ALiBi slopes by its rank in the whole job, which may hold several copies of a model."""
    return lambda **arguments: softmax(**arguments | {"head_offset": first})


def _on_a_copy(project: Operation) -> Operation:
    return lambda input, weight: project(input=input.clone(), weight=weight)


def _residual_once(stock: Operation, degree: int) -> Operation:
    """The RMS kernel has added attention's output to the residual, and `stock` would add it again."""
    return lambda hidden_state, residual, **_: torch.add(hidden_state, residual, alpha=1 / degree, out=residual)


def _closing_norm(degree: int) -> Operation:
    """The ranks' sum is `degree` times the layer's output, so epsilon grows as its variance does."""
    return lambda hidden, weight, bias, eps: F.layer_norm(hidden, weight.shape, weight, bias, eps * degree**2)
