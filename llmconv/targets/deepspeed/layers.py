"""Builds a DeepSpeed inference layer, and replaces the operations that DeepSpeed computes incorrectly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmconv.emulation.arithmetic import apply_norm
from llmconv.emulation.attention import alibi_slopes, distances
from llmconv.numerics import TORCH_DTYPES
from llmconv.options import Options
from llmconv.policies.spec import Rotary, Spec
from llmconv.targets.deepspeed import bounds, limits
from llmconv.targets.deepspeed.files import HEAD_NORMS, QKV_BIAS
from llmconv.targets.deepspeed.group import Group

Operation = Callable[..., Any]


class Rotation:
    """Applies RoPE before the attention kernel, for models whose RoPE the kernel computes incorrectly."""

    def __init__(self, rotary: Rotary, spec: Spec, options: Options, device: torch.device) -> None:
        channel, half = torch.arange(rotary.dim), rotary.dim // 2
        if rotary.interleaved:
            pair, partner = channel // 2, channel ^ 1  # XOR swaps channels 0 and 1, 2 and 3, and so on
        else:
            pair, partner = channel % half, (channel + half) % rotary.dim
        angles = torch.arange(options.max_length)[:, None, None] * torch.tensor(rotary.frequencies)[pair]
        self._cos = (angles.cos() * rotary.gain).to(device)
        # The sine is negated for the first channel of each pair, which replaces the negation in `rotate_half`.
        self._sin = (angles.sin() * rotary.gain * (channel - partner).sign()).to(device)
        self._partner = partner.to(device)
        self._head_dim, self._heads = spec.head_dim, (spec.heads + spec.kv_heads) // options.tp_size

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


class Alibi:
    """Applies ALiBi before the softmax kernel, as a penalty on each key's distance from the query.

    The kernel's ALiBi multiplies each key's absolute position by the slope in the layers' dtype. Late in a long
    sequence, that rounds neighboring positions to the same value.
    """

    def __init__(self, spec: Spec, options: Options, group: Group) -> None:
        self._slopes = alibi_slopes(spec.heads).chunk(options.tp_size)[group.rank][:, None, None].to(group.device)

    def seek(self, start: int, stop: int) -> None:
        """Selects the positions of the tokens that come next."""
        self._distances = distances(start, stop, self._slopes.device).clamp_(min=0).float()

    def before(self, softmax: Operation, scale: float) -> Operation:
        """Wraps the softmax kernel, which multiplies the scores that it is given by `scale`."""
        slopes = self._slopes / scale

        def penalize_and_softmax(attn_scores: Tensor, **arguments: Any) -> Any:
            return softmax(attn_scores=attn_scores.addcmul_(slopes, self._distances, value=-1), **arguments)

        return penalize_and_softmax


Positions = Rotation | Alibi | None


def build_position_encoding(spec: Spec, options: Options, group: Group) -> Positions:
    """Returns the object that applies RoPE or ALiBi outside the attention kernel, or None if none is needed."""
    if spec.positions == "alibi":
        return Alibi(spec, options, group)
    if spec.rotary and not bounds.rotary_in_kernel(spec, options):
        return Rotation(spec.rotary, spec, options, group.device)
    return None


def build_layer(
    spec: Spec, options: Options, index: int, weights: dict[str, Tensor], group: Group, positions: Positions
) -> Any:
    """Returns DeepSpeed's layer for one rank, with its weights loaded and its incorrect operations replaced."""
    from deepspeed.model_implementations.transformers.ds_transformer import DeepSpeedTransformerInference

    layer = DeepSpeedTransformerInference(_build_config(spec, options, rotary_in_kernel=positions is None))
    attention, mlp = layer.attention, layer.mlp
    layer.config.layer_id = index  # DeepSpeed counts the layers of every model in the process
    layer._should_allocate_workspace = False  # the layer would allocate only once, for the size of the first batch
    attention.norm_factor = spec.scales[index] ** -0.5  # the kernel divides scores by its square

    if spec.residual_layout == "post-norm":  # the QKV kernel requires a bias tensor even if it does not add it
        weights = {QKV_BIAS: torch.zeros(3 * spec.hidden // options.tp_size)} | weights

    # Decoding is bound by the host, and much of the host's time goes to nn.Module's lookups and call hooks. So weights
    # are stored as plain tensors, and operations as bound methods.
    for name, weight in weights.items():
        owner, _, leaf = name.rpartition(".")
        if owner not in HEAD_NORMS:
            setattr(layer.get_submodule(owner), leaf, weight.to(group.device, TORCH_DTYPES[options.dtype]).contiguous())
    for owner in (attention, mlp):
        for name, operation in list(owner.named_children()):
            delattr(owner, name)
            setattr(owner, name, operation.forward)

    if bounds.norm_is_overwritten(spec, options.tp_size):
        attention.qkv_func = _project_outside_workspace(attention.qkv_func, attention.attn_qkvw)
    attention.adjust_qkv = _build_clip_and_qk_norm(spec, options.tp_size, weights, group.device)
    if spec.qkv_clip or spec.qk_norm:
        attention.qkv_func = _adjust_projection(attention.qkv_func, attention.adjust_qkv)
    if isinstance(positions, Rotation):
        attention.score_context_func = positions.before(attention.score_context_func)
    if isinstance(positions, Alibi):
        attention.softmax_func = positions.before(attention.softmax_func, spec.scales[index])
    if bounds.context_is_overwritten(spec, options.tp_size):
        attention.vector_matmul_func = _copy_input_first(attention.vector_matmul_func)
    if spec.norm == "rms":
        mlp.residual_add_func = _add_residual_once(mlp.residual_add_func, options.tp_size)
    if spec.residual_layout == "post-norm":
        del layer.layer_norm
        layer.layer_norm = _build_post_norm(options.tp_size)
    # The layer gets no process group. Its all-reduces go through `group`, which counts them.
    if options.tp_size > 1:
        mlp.residual_add_func = _add_all_reduce(mlp.residual_add_func, group)
        if count_all_reduces(spec) == 2:
            attention.vector_matmul_func = _add_all_reduce(attention.vector_matmul_func, group)
    return layer


def count_all_reduces(spec: Spec) -> int:
    """Returns the number of all-reduces in one layer."""
    return 1 if spec.residual_layout.startswith("parallel") else 2


def _build_config(spec: Spec, options: Options, rotary_in_kernel: bool) -> Any:
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
    from deepspeed.utils.types import ActivationFuncType, NormType

    activations = {"gelu_tanh": "GELU", "gelu_erf": "GATED_GELU", "relu": "ReLU", "silu": "GATED_SILU"}
    rotary = spec.rotary if rotary_in_kernel else None
    return DeepSpeedInferenceConfig(
        hidden_size=spec.hidden,
        intermediate_size=spec.intermediate,
        heads=spec.heads,
        num_kv=spec.kv_heads,
        mp_size=options.tp_size,
        dtype=TORCH_DTYPES[options.dtype],
        norm_type=NormType.RMSNorm if spec.norm == "rms" else NormType.LayerNorm,
        layer_norm_eps=spec.eps,
        pre_layer_norm=spec.residual_layout != "post-norm",
        mlp_after_attn=not spec.residual_layout.startswith("parallel"),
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


def _add_all_reduce(operation: Operation, group: Group) -> Operation:
    return lambda **arguments: group.sum(operation(**arguments))


def _project_outside_workspace(norm_and_project: Operation, matrix: Tensor) -> Operation:
    """Wraps the fused norm and QKV kernel so that the projection runs outside DeepSpeed's workspace.

    The kernel is used only for its norm, and gets just a few columns to project.
    """
    few_columns = matrix[:, : limits.VECTOR].contiguous()

    def project(weight: Tensor, bias: Tensor | None, **arguments: Any) -> tuple[Tensor, Tensor]:
        _, normed = norm_and_project(weight=few_columns, bias=None, **arguments)
        projected = normed @ weight
        if bias is not None:
            projected.add_(bias)
        return projected, normed

    return project


def _adjust_projection(project: Operation, adjust_qkv: Operation) -> Operation:
    """Wraps the fused norm and QKV kernel, so that `adjust_qkv` changes the projection in place."""

    def project_and_adjust(**arguments: Any) -> tuple[Tensor, Tensor]:
        fused, normed = project(**arguments)
        adjust_qkv(fused)
        return fused, normed

    return project_and_adjust


def _build_clip_and_qk_norm(spec: Spec, tp_size: int, weights: dict[str, Tensor], device: torch.device) -> Operation:
    """Returns a function that applies the model's QKV clipping and per-head query and key norms, if it has them."""
    counts = dict(zip(HEAD_NORMS, (spec.heads // tp_size, spec.kv_heads // tp_size), strict=True))

    def stack_per_head(leaf: str) -> Tensor | None:
        rows = [
            weights[role].expand(count, -1) for part, count in counts.items() if (role := f"{part}.{leaf}") in weights
        ]
        return torch.cat(rows).to(device, torch.float32) if rows else None

    gain, shift = stack_per_head("weight"), stack_per_head("bias")

    def adjust_qkv(fused: Tensor) -> None:
        if spec.qkv_clip:
            fused.clamp_(-spec.qkv_clip, spec.qkv_clip)
        if gain is not None:
            heads = fused.unflatten(-1, (-1, spec.head_dim))[:, :, : len(gain)]
            scaled = apply_norm(heads.float(), spec.norm, spec.eps, weight=None, bias=None).mul_(gain)
            heads.copy_(scaled if shift is None else scaled.add_(shift))

    return adjust_qkv


def _copy_input_first(project: Operation) -> Operation:
    """Wraps the output projection, so that it reads a copy of its input from outside DeepSpeed's workspace."""
    return lambda input, weight: project(input=input.clone(), weight=weight)


def _add_residual_once(upstream: Operation, tp_size: int) -> Operation:
    """Returns a replacement for `upstream` that adds attention's output to the residual only once.

    The RMSNorm kernel has already added that output, and `upstream` would add it again.
    """
    return lambda hidden_state, residual, **_: torch.add(hidden_state, residual, alpha=1 / tp_size, out=residual)


def _build_post_norm(tp_size: int) -> Operation:
    """Returns the last LayerNorm of a post-norm layer.

    The all-reduce gives `tp_size` times the layer's output, so epsilon is scaled by `tp_size**2`, as the variance is.
    """
    return lambda hidden, weight, bias, eps: F.layer_norm(hidden, weight.shape, weight, bias, eps * tp_size**2)
