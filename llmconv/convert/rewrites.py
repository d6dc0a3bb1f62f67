"""Changes to a model's weights that keep its function.

Each must give the same bits on any machine, because validation replays it. So arithmetic is elementwise in f32, and
any sum is taken in f64.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llmconv.policies.model import Lazy, Model, Roles
from llmconv.policies.roles import Shape
from llmconv.policies.spec import Spec
from llmconv.report import Rewrite

Rewritten = tuple[Model, list[Rewrite]]
BLOCK = 2**20  # elements in f32 at a time


def in_turn(model: Model, *steps: Callable[[Model], Rewritten]) -> Rewritten:
    """Applies each rewrite to the result of the one before, and gathers the records of those that changed anything."""
    applied: list[Rewrite] = []
    for step in steps:
        model, records = step(model)
        applied += records
    return model, applied


def by_rows(source: Lazy, prepare: Callable[[Tensor], Callable[[Tensor, slice], Tensor]]) -> Lazy:
    """Arithmetic on blocks of rows, rounded once. `prepare` sees the whole input, and returns a block's function."""

    def load(dtype: torch.dtype) -> Tensor:
        values = source.load(torch.float32)
        compute, result = prepare(values), torch.empty(source.shape, dtype=dtype)
        step = max(1, BLOCK * len(values) // values.numel())
        for low in range(0, len(values), step):
            rows = slice(low, low + step)
            result[rows] = compute(values[rows].float(), rows)
        return result

    return replace(source, load=load, computed=True)


def scaled(source: Lazy, factor: float) -> Lazy:
    """Multiplies every value by `factor`."""
    return by_rows(source, lambda _: lambda block, rows: block * factor)


def fold_scales(model: Model) -> Rewritten:
    """Folds each layer's attention scale into Q, for a runtime that knows only the usual one."""
    standard = model.spec.head_dim**-0.5
    if "scale" not in model.spec.features():
        return model, []
    layers = [
        {role: scaled(lazy, scale / standard) if role.startswith("q.") else lazy for role, lazy in roles.items()}
        for roles, scale in zip(model.layers, model.spec.scales, strict=True)
    ]
    spec = model.spec.with_layers(scale=None)
    why = "The attention scale is folded into Q, since the runtime always divides by the square root of the head size."
    return Model(spec, model.non_layer, layers), [Rewrite(name="fold-scale", description=why)]


def fill_slots(model: Model, biases: frozenset[str]) -> Rewritten:
    """Adds neutral values for the biases and norm weights that a runtime demands and the model lacks."""
    spec = replace(model.spec, biases=biases, norm_affine=True)
    if spec == model.spec:
        return model, []

    def filled(roles: Roles, shapes: dict[str, Shape]) -> Roles:
        dtype = model.non_layer["embed.weight"].dtype
        return {r: roles.get(r) or Lazy.filled(shape, r.endswith("weight"), dtype) for r, shape in shapes.items()}

    added = [f"{name} bias" for name in sorted(biases - model.spec.biases)]
    added += [] if model.spec.norm_affine else ["norm weights"]
    why = f"The runtime's class demands what this model lacks ({', '.join(added)}), so neutral values are written."
    layers = [filled(roles, spec.layer_shapes()) for roles in model.layers]
    return Model(spec, filled(model.non_layer, spec.non_layer_shapes()), layers), [
        Rewrite(name="fill-slots", description=why)
    ]


def copy_shared_norm(model: Model) -> Rewritten:
    """Gives attention and the MLP a norm each, for a runtime whose parallel residual has two."""
    if model.spec.wiring != "parallel-shared-norm":
        return model, []
    layers = [
        roles | {r.replace("attn_", "mlp_"): lazy for r, lazy in roles.items() if r.startswith("attn_norm.")}
        for roles in model.layers
    ]
    why = "Attention and the MLP share one norm, and the runtime has one for each, so it is written twice."
    spec = replace(model.spec, wiring="parallel")
    return Model(spec, model.non_layer, layers), [Rewrite(name="copy-norm", description=why)]


def pair_rotary_in_halves(model: Model) -> Rewritten:
    """Reorders the channels of Q and K, for a runtime whose rotary positions pair each half with the other."""
    spec, rotary = model.spec, model.spec.rotary
    if rotary is None or not rotary.interleaved:
        return model, []
    order = torch.cat([torch.arange(rotary.dim).view(-1, 2).T.flatten(), torch.arange(rotary.dim, spec.head_dim)])

    def reordered(lazy: Lazy) -> Lazy:
        rows = (torch.arange(0, lazy.shape[0], spec.head_dim)[:, None] + order).flatten()
        return lazy.moved(partial(torch.index_select, dim=0, index=rows))

    layers = [
        {role: reordered(lazy) if role.startswith(("q.", "k.")) else lazy for role, lazy in roles.items()}
        for roles in model.layers
    ]
    why = "The rotary channels of Q and K are reordered, since the runtime pairs halves and the model neighbours."
    spec = spec.with_layers(rotary=replace(rotary, interleaved=False))
    return Model(spec, model.non_layer, layers), [Rewrite(name="rotary-in-halves", description=why)]


def can_fold_head_bias(spec: Spec) -> bool:
    """Whether an affine LayerNorm feeds the head directly, as `fold_head_bias` needs."""
    return spec.norm == "layer" and spec.final_norm and spec.norm_affine and not spec.projected_dim


def fold_head_bias(model: Model) -> Rewritten:
    """Folds the final LayerNorm and the head's bias into the head, for a runtime whose head has no bias."""
    spec = model.spec
    if "head" not in spec.biases or not can_fold_head_bias(spec):
        return model, []
    folded = [model.non_layer[role] for role in ("final_norm.weight", "final_norm.bias", "head.bias")]

    def fold(_: Tensor) -> Callable[[Tensor, slice], Tensor]:
        # A normalised vector sums to zero. With a norm bias of ones, a constant added to a row acts as its bias.
        gain, shift, bias = (lazy.load(torch.float32) for lazy in folded)
        difference = shift.double() - gain.double()

        def compute(block: Tensor, rows: slice) -> Tensor:
            constant = (block.double() @ difference + bias[rows].double()) / spec.hidden
            return (block * gain.float()).add_(constant.float()[:, None])

        return compute

    ones = Lazy.filled((spec.hidden,), 1, folded[0].dtype)
    non_layer = {role: lazy for role, lazy in model.non_layer.items() if role != "head.bias"}
    non_layer |= {"final_norm.weight": ones, "final_norm.bias": ones}
    non_layer["head.weight"] = by_rows(model.non_layer["head.weight"], fold).made_from(*folded)
    why = "The runtime's head has no bias, so the bias and the final norm's weights are folded into the head."
    unbiased = replace(spec, biases=spec.biases - {"head"}, tied=False)
    return Model(unbiased, non_layer, model.layers), [Rewrite(name="fold-head-bias", description=why)]


def drop_windows(model: Model, length: int) -> Rewritten:
    """Makes local attention global. The caller has made sure that no window is shorter than `length`."""
    if not any(model.spec.windows):
        return model, []
    why = f"Local attention is written as global, which is the same thing up to the limit of {length} positions."
    spec = model.spec.with_layers(window=None)
    non_layer = model.non_layer
    if spec.positions == "learned":
        # With the table cut at the window, the library refuses a longer n_positions, and does not go wrong in silence.
        rows = min(filter(None, (spec.max_positions, *model.spec.windows)))
        spec = replace(spec, max_positions=rows)
        shape = spec.non_layer_shapes()["positions.weight"]
        non_layer = non_layer | {
            "positions.weight": non_layer["positions.weight"].moved(lambda table: table[: shape[0]], shape)
        }
    return Model(spec, non_layer, model.layers), [Rewrite(name="inside-window", description=why)]


def repeat_kv_heads(model: Model, kv_heads: int) -> Rewritten:
    """Repeats each key-value head in place until there are `kv_heads`."""
    spec, times = model.spec, kv_heads // model.spec.kv_heads
    if times == 1:
        return model, []

    def repeated(lazy: Lazy) -> Lazy:
        shape = (lazy.shape[0] * times, *lazy.shape[1:])
        return lazy.moved(
            lambda t: t.unflatten(0, (spec.kv_heads, -1)).repeat_interleave(times, 0).flatten(0, 1), shape
        )

    layers = [
        {role: repeated(lazy) if role.startswith(("k.", "v.")) else lazy for role, lazy in roles.items()}
        for roles in model.layers
    ]
    why = f"The {spec.kv_heads} key-value heads are repeated to {kv_heads}, so that each rank has whole heads."
    return Model(replace(spec, kv_heads=kv_heads), model.non_layer, layers), [
        Rewrite(name="repeat-kv", description=why)
    ]
