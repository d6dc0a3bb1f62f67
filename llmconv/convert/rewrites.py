"""Rewrites: changes to a model's weights that do not change what the model computes.

Validation replays each rewrite, so a rewrite must produce the same bits on every machine. For that reason, all
arithmetic is elementwise in fp32, and all sums are computed in fp64.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llmconv.policies.model import Lazy, Model, Roles
from llmconv.policies.roles import (
    Shape,
    layer_shapes,
    non_layer_shapes,
    part_name,
)
from llmconv.policies.spec import Spec
from llmconv.report import Rewrite
from llmconv.system.buffers import allocate

Rewritten = tuple[Model, list[Rewrite]]
BLOCK_ELEMENTS = 2**20  # the number of elements that are converted to fp32 at a time

# The features that the Llama rewrites can remove from a spec. A feature is removed only when the result is exact, so a
# target must check the spec that the rewrites return.
FOLDED_BY_AS_LLAMA = frozenset(
    {
        "embed_multiplier",
        "residual_multiplier",
        "logit_multiplier",
        "scale",
        "norm_offset",
        "norm=layer",
        "norm_affine=False",
        "norm_bias=False",
    }
)


def apply_rewrites(model: Model, *steps: Callable[[Model], Rewritten]) -> Rewritten:
    """Applies `steps` in order. Returns the final model and the records of the rewrites that changed something."""
    applied: list[Rewrite] = []
    for step in steps:
        model, records = step(model)
        applied += records
    return model, applied


def get_rewritten_spec(spec: Spec, *steps: Callable[[Model], Rewritten]) -> Spec:
    """Returns the spec that `steps` would produce, so that a target can check it before reading any weights."""
    return apply_rewrites(Model.blank(spec, layers=0), *steps)[0].spec


def map_row_blocks(source: Lazy, prepare: Callable[[Tensor], Callable[[Tensor, slice], Tensor]]) -> Lazy:
    """Returns a lazy tensor that is computed in blocks of rows and rounded once.

    `prepare` receives the whole input, and returns the function to apply to each block.
    """

    def load(dtype: torch.dtype) -> Tensor:
        values = source.load(torch.float32)
        compute, result = prepare(values), torch.empty(source.shape, dtype=dtype)
        step = max(1, BLOCK_ELEMENTS * len(values) // values.numel())
        for low in range(0, len(values), step):
            rows = slice(low, low + step)
            result[rows] = compute(values[rows].float(), rows)
        return result

    return replace(source, load=load, computed=True)


def scaled(source: Lazy, factor: float) -> Lazy:
    """Returns `source` multiplied by `factor`."""
    return map_row_blocks(source, lambda _: lambda block, rows: block * factor)


def compute_mean_row(values: Tensor) -> Tensor:
    """Returns the mean along dim 0, in fp32."""
    blocks = values.split(max(1, BLOCK_ELEMENTS * len(values) // values.numel()))
    return (torch.stack([block.double().sum(0) for block in blocks]).sum(0) / len(values)).float()


def subtract_mean(source: Lazy, dim: int) -> Lazy:
    """Returns `source` minus its mean along `dim`."""

    def prepare_mean_row(values: Tensor) -> Callable[[Tensor, slice], Tensor]:
        mean = compute_mean_row(values)
        return lambda block, rows: block - mean

    def subtract_row_means(block: Tensor, rows: slice) -> Tensor:
        return block - block.double().mean(dim, keepdim=True).float()

    return map_row_blocks(source, prepare_mean_row if dim == 0 else lambda _: subtract_row_means)


def _map_parts(roles: Roles, parts: Collection[str], change: Callable[[Lazy], Lazy]) -> Roles:
    """Returns `roles` with `change` applied to the weights and biases of `parts`, in every expert."""
    return {role: change(lazy) if part_name(role) in parts else lazy for role, lazy in roles.items()}


def fold_scales(model: Model) -> Rewritten:
    """Folds each layer's attention scale into Q or the query norm, for a runtime that always uses 1 / sqrt(head_dim).

    The model is returned unchanged if the scaled queries would be clipped, or if the query norm has an offset.
    """
    spec = model.spec
    clipped_after_fold = spec.qkv_clip and not spec.qk_norm
    offset_after_fold = spec.qk_norm and spec.norm_offset
    if "scale" not in spec.features() or clipped_after_fold or offset_after_fold:
        return model, []
    part, place = ("q_norm", "the query norm") if spec.qk_norm else ("q", "Q")
    layers = [
        _map_parts(roles, [part], partial(scaled, factor=scale / spec.head_dim**-0.5))
        for roles, scale in zip(model.layers, spec.scales, strict=False)
    ]
    description = (
        f"The attention scale was folded into {place}, "
        "because the runtime always scales attention scores by 1 / sqrt(head_dim)."
    )
    record = Rewrite(name="fold-scale", description=description)
    return Model(spec.with_layers(scale=None), model.non_layer, layers), [record]


def fill_missing_parameters(model: Model, biases: frozenset[str]) -> Rewritten:
    """Adds zero biases and all-ones norm weights where the runtime requires parameters that the model does not have."""
    spec = replace(model.spec, biases=biases, norm_affine=True, norm_bias=True)
    if spec == model.spec:
        return model, []

    def fill(roles: Roles, shapes: dict[str, Shape]) -> Roles:
        dtype = model.non_layer["embed.weight"].dtype
        complete = {}
        for role, shape in shapes.items():
            neutral = 1 if role.endswith("weight") else 0
            complete[role] = roles.get(role) or Lazy.filled(shape, neutral, dtype)
        return complete

    added = [f"{name} bias" for name in sorted(biases - model.spec.biases)]
    if not model.spec.norm_affine:
        added.append("norm weights")
    if not model.spec.norm_bias:
        added.append("norm biases")
    description = (
        f"The runtime's model class requires parameters that this model does not have ({', '.join(added)}), "
        "so neutral values were written: zeros for biases and ones for norm weights."
    )
    layers = [fill(roles, layer_shapes(spec)) for roles in model.layers]
    non_layer = fill(model.non_layer, non_layer_shapes(spec))
    return Model(spec, non_layer, layers), [Rewrite(name="fill-slots", description=description)]


def fold_residual_multiplier(model: Model) -> Rewritten:
    """Folds the residual multiplier into the output projections of attention and the MLP."""
    factor = model.spec.residual_multiplier
    if factor == 1:
        return model, []
    layers = [_map_parts(roles, ("o", "down"), partial(scaled, factor=factor)) for roles in model.layers]
    description = (
        f"The residual multiplier ({factor:g}) was folded into the output projections of attention and the MLP."
    )
    spec = replace(model.spec, residual_multiplier=1.0)
    return Model(spec, model.non_layer, layers), [Rewrite(name="fold-residual-multiplier", description=description)]


def fold_non_layer_multipliers(model: Model) -> Rewritten:
    """Folds the embedding multiplier into the embedding and the logit multiplier into lm_head, and unties them."""
    non_layer, records = model.non_layer, []
    for part, name, matrix, factor in (
        ("embed", "embedding", "the embedding matrix", model.spec.embed_multiplier),
        ("head", "logit", "lm_head", model.spec.logit_multiplier),
    ):
        if factor != 1:
            non_layer = _map_parts(non_layer, [part], partial(scaled, factor=factor))
            description = f"The {name} multiplier ({factor:g}) was folded into {matrix}."
            records.append(Rewrite(name=f"fold-{name}-multiplier", description=description))
    spec = replace(model.spec, embed_multiplier=1.0, logit_multiplier=1.0, tied=model.spec.tied and not records)
    return Model(spec, non_layer, model.layers), records


def fold_norm_offset(model: Model) -> Rewritten:
    """Adds the norms' offset to their weights."""
    offset = model.spec.norm_offset
    if not offset:
        return model, []

    def add_offset(roles: Roles) -> Roles:
        # The sum needs more bits than the stored dtype has. Mark it as fp32, so that a runtime that can store norms in
        # fp32 keeps the extra bits.
        return roles | {
            role: replace(map_row_blocks(lazy, lambda _: lambda block, rows: block + offset), dtype=torch.float32)
            for role, lazy in roles.items()
            if role.endswith("_norm.weight")
        }

    description = (
        f"The model adds {offset:g} to its norm weights at run time and the runtime does not, "
        "so the offset was added to the stored weights."
    )
    folded = Model(
        replace(model.spec, norm_offset=0.0), add_offset(model.non_layer), [add_offset(roles) for roles in model.layers]
    )
    return folded, [Rewrite(name="fold-norm-offset", description=description)]


def layer_norm_as_rms(model: Model) -> Rewritten:
    """Replaces LayerNorm with RMSNorm, for a runtime that supports a gated MLP only together with RMSNorm.

    Everything that is added to the residual stream is centered, and on zero-mean input the two norms are equal. This is
    exact only if the residual stream is read by nothing except LayerNorms without a bias.
    """
    spec = model.spec
    unbiased = spec.norm == "layer" and not (spec.norm_affine and spec.norm_bias)
    only_normed = spec.residual_layout not in ("post-norm", "normed-residual") and spec.final_norm
    if not (spec.gated and unbiased and only_normed) or spec.qk_norm or spec.embed_norm or spec.projected_dim:
        return model, []
    non_layer = _map_parts(model.non_layer, ("embed", "positions"), partial(subtract_mean, dim=1))
    layers = [_map_parts(roles, ("o", "down"), partial(subtract_mean, dim=0)) for roles in model.layers]
    as_rms = Model(replace(spec, norm="rms", norm_bias=True, tied=False), non_layer, layers)
    description = (
        "The embedding matrix and the output projections were centered, so that the residual stream has zero mean. "
        "The runtime's RMSNorm then gives the same result as the model's LayerNorm."
    )
    model, filled = fill_missing_parameters(as_rms, spec.biases)
    return model, [Rewrite(name="layer-norm-as-rms", description=description), *filled]


def as_llama(model: Model) -> Rewritten:
    """Applies the rewrites that remove differences from Llama's block: multipliers, the norm offset and LayerNorm."""
    return apply_rewrites(
        model, fold_non_layer_multipliers, fold_residual_multiplier, fold_norm_offset, layer_norm_as_rms, fold_scales
    )


def copy_shared_norm(model: Model) -> Rewritten:
    """Duplicates the norm that attention and the MLP share, for a runtime whose parallel residual has two norms."""
    if model.spec.residual_layout != "parallel-shared-norm":
        return model, []
    layers = [
        roles | {r.replace("attn_", "mlp_"): lazy for r, lazy in roles.items() if r.startswith("attn_norm.")}
        for roles in model.layers
    ]
    description = "Attention and the MLP share one norm, but the runtime expects two, so the norm was duplicated."
    spec = replace(model.spec, residual_layout="parallel")
    return Model(spec, model.non_layer, layers), [Rewrite(name="copy-norm", description=description)]


def pair_rotary_in_halves(model: Model) -> Rewritten:
    """Reorders the channels of Q and K from interleaved RoPE to the half-split RoPE that the runtime uses."""
    spec, rotary = model.spec, model.spec.rotary
    if rotary is None or not rotary.interleaved:
        return model, []
    # Within a head: the even RoPE channels, then the odd RoPE channels, then the channels that RoPE does not rotate.
    order = torch.cat([torch.arange(rotary.dim).view(-1, 2).T.flatten(), torch.arange(rotary.dim, spec.head_dim)])

    def reordered(lazy: Lazy) -> Lazy:
        rows = (torch.arange(0, lazy.shape[0], spec.head_dim)[:, None] + order).flatten()
        return lazy.moved(partial(_select_rows, rows))

    layers = [_map_parts(roles, ("q", "k", "q_norm", "k_norm"), reordered) for roles in model.layers]
    description = (
        "The RoPE channels of Q and K were reordered, because the model pairs adjacent channels (interleaved) "
        "and the runtime pairs the first half with the second half."
    )
    spec = spec.with_layers(rotary=replace(rotary, interleaved=False))
    return Model(spec, model.non_layer, layers), [Rewrite(name="rotary-in-halves", description=description)]


def _select_rows(rows: Tensor, tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:  # a quantized tensor's selection is first tried on the meta device
        return tensor.index_select(0, rows)
    return torch.index_select(tensor, 0, rows, out=allocate((len(rows), *tensor.shape[1:]), tensor.dtype))


def can_fold_head_bias(spec: Spec) -> bool:
    """Returns whether an affine LayerNorm feeds lm_head directly, which `fold_head_bias` requires."""
    affine = spec.norm == "layer" and spec.norm_affine and spec.norm_bias and not spec.norm_offset
    return affine and spec.final_norm and not spec.projected_dim


def fold_head_bias(model: Model) -> Rewritten:
    """Folds the final LayerNorm's parameters and the lm_head bias into lm_head, for a runtime without that bias."""
    spec = model.spec
    if "head" not in spec.biases or not can_fold_head_bias(spec):
        return model, []
    folded = [model.non_layer[role] for role in ("final_norm.weight", "final_norm.bias", "head.bias")]

    def fold(_: Tensor) -> Callable[[Tensor, slice], Tensor]:
        # A normalized vector sums to zero. So if the norm's bias is all ones, adding a constant to a row of lm_head
        # acts as a bias for that row.
        gain, shift, bias = (lazy.load(torch.float32) for lazy in folded)
        difference = shift.double() - gain.double()

        def compute(block: Tensor, rows: slice) -> Tensor:
            constant = (block.double() @ difference + bias[rows].double()) / spec.hidden
            return (block * gain.float()).add_(constant.float()[:, None])

        return compute

    ones = Lazy.filled((spec.hidden,), 1, folded[0].dtype)
    non_layer = {role: lazy for role, lazy in model.non_layer.items() if role != "head.bias"}
    non_layer |= {"final_norm.weight": ones, "final_norm.bias": ones}
    non_layer["head.weight"] = map_row_blocks(model.non_layer["head.weight"], fold).made_from(*folded)
    description = (
        "The runtime's lm_head has no bias, "
        "so the lm_head bias and the final norm's parameters were folded into the lm_head weights."
    )
    unbiased = replace(spec, biases=spec.biases - {"head"}, tied=False)
    return Model(unbiased, non_layer, model.layers), [Rewrite(name="fold-head-bias", description=description)]


def drop_windows(model: Model, length: int) -> Rewritten:
    """Replaces sliding-window attention with full attention.

    The caller must ensure that every window covers `length`.
    """
    if not any(model.spec.windows):
        return model, []
    description = (
        "Sliding-window attention was replaced with full attention. "
        f"The two are identical up to this artifact's limit of {length} positions."
    )
    spec = model.spec.with_layers(window=None)
    non_layer = model.non_layer
    if spec.positions == "learned":
        # Truncate the position embedding to the window. The library then rejects a larger n_positions instead of
        # silently computing wrong results.
        rows = min(filter(None, (spec.max_positions, *model.spec.windows)))
        spec = replace(spec, max_positions=rows)
        shape = non_layer_shapes(spec)["positions.weight"]
        non_layer = non_layer | {
            "positions.weight": non_layer["positions.weight"].moved(lambda matrix: matrix[: shape[0]], shape)
        }
    return Model(spec, non_layer, model.layers), [Rewrite(name="inside-window", description=description)]


def repeat_kv_heads(model: Model, kv_heads: int, reason: str = "so that each rank has whole KV heads") -> Rewritten:
    """Repeats each KV head, with its copies adjacent, until there are `kv_heads` KV heads."""
    spec, times = model.spec, kv_heads // model.spec.kv_heads
    if times == 1:
        return model, []

    def repeated(lazy: Lazy) -> Lazy:
        shape = (lazy.shape[0] * times, *lazy.shape[1:])
        return lazy.moved(
            lambda t: t.unflatten(0, (spec.kv_heads, -1)).repeat_interleave(times, 0).flatten(0, 1), shape
        )

    layers = [_map_parts(roles, ("k", "v"), repeated) for roles in model.layers]
    description = f"The number of KV heads was raised from {spec.kv_heads} to {kv_heads} by copying, {reason}."
    return Model(replace(spec, kv_heads=kv_heads), model.non_layer, layers), [
        Rewrite(name="repeat-kv", description=description)
    ]
