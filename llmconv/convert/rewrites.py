"""Changes to a model's weights that keep its function.

Each must give the same bits on any machine, because validation replays it. So arithmetic is elementwise in f32, and
any sum is taken in f64.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isclose

import torch
from torch import Tensor

from llmconv.policies.model import Lazy, Model, Roles
from llmconv.policies.spec import Shape
from llmconv.report import Rewrite

Rewritten = tuple[Model, list[Rewrite]]
BLOCK = 2**20  # elements in f32 at a time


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
    return by_rows(source, lambda _: lambda block, rows: block * factor)


def fold_scales(model: Model) -> Rewritten:
    """For a runtime that always divides scores by the square root of the head size."""
    standard = model.spec.head_dim**-0.5
    if all(isclose(scale, standard) for scale in model.spec.scales):
        return model, []
    layers = [
        {role: scaled(lazy, scale / standard) if role.startswith("q.") else lazy for role, lazy in roles.items()}
        for roles, scale in zip(model.layers, model.spec.scales, strict=True)
    ]
    spec = replace(model.spec, scales=(standard,) * model.spec.layers)
    why = "The attention scale is folded into Q, since the runtime always divides by the square root of the head size."
    return Model(spec, model.ends, layers), [Rewrite(name="fold-scale", description=why)]


def fill_slots(model: Model, biases: frozenset[str]) -> Rewritten:
    """For a runtime that demands biases and norm weights that the model lacks."""
    spec = replace(model.spec, biases=biases, norm_affine=True)
    if spec == model.spec:
        return model, []

    def filled(roles: Roles, shapes: dict[str, Shape]) -> Roles:
        dtype = model.ends["embed.weight"].dtype
        return {r: roles.get(r) or Lazy.filled(shape, r.endswith("weight"), dtype) for r, shape in shapes.items()}

    added = [f"{name} bias" for name in sorted(biases - model.spec.biases)]
    added += [] if model.spec.norm_affine else ["norm weights"]
    why = f"The runtime's class demands what this model lacks ({', '.join(added)}), so neutral values are written."
    layers = [filled(roles, spec.layer_shapes()) for roles in model.layers]
    return Model(spec, filled(model.ends, spec.end_shapes()), layers), [Rewrite(name="fill-slots", description=why)]


def gptj_as_neox(model: Model) -> Rewritten:
    """Two norms for one, rotary channels in halves, and no head bias."""
    spec, rotary = model.spec, model.spec.rotary
    assert rotary is not None
    order = torch.cat([torch.arange(rotary.dim).view(-1, 2).T.flatten(), torch.arange(rotary.dim, spec.head_dim)])
    rows = (torch.arange(spec.heads)[:, None] * spec.head_dim + order).flatten()
    layers = [
        roles
        | {role: roles[role].moved(partial(torch.index_select, dim=0, index=rows)) for role in ("q.weight", "k.weight")}
        | {"mlp_norm.weight": roles["attn_norm.weight"], "mlp_norm.bias": roles["attn_norm.bias"]}
        for roles in model.layers
    ]

    def fold(_: Tensor) -> Callable[[Tensor, slice], Tensor]:
        # A normalised vector sums to zero. With a norm bias of ones, a constant added to a row acts as its bias.
        gain, shift, bias = (
            model.ends[role].load(torch.float32) for role in ("final_norm.weight", "final_norm.bias", "head.bias")
        )
        difference = shift.double() - gain.double()

        def compute(block: Tensor, rows: slice) -> Tensor:
            constant = (block.double() @ difference + bias[rows].double()) / spec.hidden
            return (block * gain.float()).add_(constant.float()[:, None])

        return compute

    ones = Lazy.filled((spec.hidden,), 1, model.ends["final_norm.weight"].dtype)
    ends = {"embed.weight": model.ends["embed.weight"], "final_norm.weight": ones, "final_norm.bias": ones}
    ends["head.weight"] = by_rows(model.ends["head.weight"], fold)
    neox = replace(
        spec, wiring="parallel", rotary=replace(rotary, interleaved=False), biases=spec.biases - {"head"}, tied=False
    )
    why = (
        "GPT-J is written as GPT-NeoX, because the library's GPT-J graph has a wrong attention mask and ignores "
        "padding. Load it with GPTNeoXForSampling: code that uses GPTJForSampling will not work."
    )
    return Model(neox, ends, layers), [Rewrite(name="gptj-as-neox", description=why)]


def drop_windows(model: Model, length: int) -> Rewritten:
    """For a runtime with no windows. The caller has made sure that none is shorter than `length`."""
    if not any(model.spec.windows):
        return model, []
    why = f"Local attention is written as global, which is the same thing up to the limit of {length} positions."
    spec = replace(model.spec, windows=(None,) * model.spec.layers)
    ends = model.ends
    if spec.positions == "learned":
        # With the table cut at the window, the library refuses a longer n_positions, and does not go wrong in silence.
        rows = min(filter(None, (spec.max_positions, *model.spec.windows)))
        spec = replace(spec, max_positions=rows)
        shape = spec.end_shapes()["positions.weight"]
        ends = ends | {"positions.weight": ends["positions.weight"].moved(lambda table: table[: shape[0]], shape)}
    return Model(spec, ends, model.layers), [Rewrite(name="inside-window", description=why)]


def repeat_kv_heads(model: Model, kv_heads: int) -> Rewritten:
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
    return Model(replace(spec, kv_heads=kv_heads), model.ends, layers), [Rewrite(name="repeat-kv", description=why)]
