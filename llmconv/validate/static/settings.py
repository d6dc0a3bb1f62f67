"""The structure check of settings: the runtime must use the source's settings, apart from two approximations."""

from collections.abc import Iterator
from dataclasses import fields
from math import isclose

from llmconv.emulation.emulator import Emulator
from llmconv.policies.spec import Rotary, Spec
from llmconv.reference.rounding import Substitution
from llmconv.report import Finding, Place, Stage

_SIMPLE_FIELDS: dict[str, tuple[str, Stage]] = {  # from a field of `Spec` to its name in messages and its stage
    "vocab": ("the vocabulary size", "embedding"),
    "hidden": ("the hidden size", "embedding"),
    "positions": ("the position embedding type", "embedding"),
    "position_offset": ("the position offset", "embedding"),
    "embed_norm": ("the embedding norm", "embedding"),
    "projected_dim": ("the embedding dimension", "embedding"),
    "norm": ("the norm type", "attention"),
    "heads": ("the number of attention heads", "attention"),
    "kv_heads": ("the number of KV heads", "attention"),
    "head_dim": ("the attention head dimension", "attention"),
    "residual_layout": ("the residual layout", "mlp"),
    "intermediate": ("the intermediate size", "mlp"),
    "gated": ("whether the MLP is gated", "mlp"),
    "experts": ("the number of experts", "mlp"),
    "experts_per_token": ("the number of experts per token", "mlp"),
    "layers": ("the number of layers", "head"),
    "final_norm": ("the final norm", "head"),
    "norm_affine": ("whether norms have weights", "attention"),
}
_SPECIAL_FIELDS = {"activation", "eps", "biases", "per_layer"}  # each has a rule in `_find_differences`
_IGNORED_FIELDS = {"max_positions", "tied"}  # a field in none of these three collections is compared with `!=`
ROPE_FIELDS_HINT = "The runtime library reads transformers 4's RoPE fields, never transformers 5's rope_parameters. "


def allowed_substitution(wanted: Spec, emulator: Emulator) -> Substitution:
    """Returns the allowed approximations that the runtime makes on this model: another GELU, or a fixed epsilon."""
    actual = emulator.spec
    activations = (wanted.activation, actual.activation) if emulator.traits.fixed_gelu else None
    return Substitution(
        tanh_gelu=activations == ("gelu_erf", "gelu_tanh"),
        exact_gelu=activations == ("gelu_tanh", "gelu_erf"),
        eps=actual.eps if emulator.traits.fixed_eps and actual.eps != wanted.eps else None,
    )


def check_settings(wanted: Spec, emulator: Emulator, external: bool) -> list[Finding]:
    """Returns a finding for each setting in which the runtime will differ from `wanted`."""
    advice = "Convert the model again."
    if external:
        command = f"`llmconv {emulator.options.target}`"
        advice = (
            f"The runtime library hard-codes or ignores this setting. Run {command} on the source: it rewrites the "
            "model to fit, or explains why it cannot."
        )
    findings = []
    for what, source, actual, stage, layer in _find_differences(wanted, emulator):
        spelling = ROPE_FIELDS_HINT if external and what == "RoPE" else ""
        findings.append(
            Finding(
                code="setting-differs",
                severity="error",
                message=f"For {what}, the source has {source}, and the runtime will use {actual}. {spelling}{advice}",
                check="structure",
                place=Place(stage=stage, layer=layer if stage in ("attention", "mlp") else None),
            )
        )
    return findings


def _find_differences(wanted: Spec, emulator: Emulator) -> Iterator[tuple[str, object, object, Stage, int]]:
    """Yields (setting, source's value, runtime's value, stage, layer) for each setting that differs."""
    actual, allowed = emulator.spec, allowed_substitution(wanted, emulator)
    for field, (what, stage) in _SIMPLE_FIELDS.items():
        if getattr(wanted, field) != getattr(actual, field):
            yield what, getattr(wanted, field), getattr(actual, field), stage, 0
    unlisted = {each.name for each in fields(wanted)} - set(_SIMPLE_FIELDS) - _SPECIAL_FIELDS - _IGNORED_FIELDS
    for field in sorted(unlisted):
        if getattr(wanted, field) != getattr(actual, field, None):
            yield field, getattr(wanted, field), getattr(actual, field, None), "attention", 0
    if wanted.activation != actual.activation and not (allowed.tanh_gelu or allowed.exact_gelu):
        yield "the activation", wanted.activation, actual.activation, "mlp", 0
    if wanted.eps != actual.eps and allowed.eps is None:
        yield "the norm epsilon", wanted.eps, actual.eps, "attention", 0
    if different := wanted.biases ^ actual.biases:
        source_biases, runtime_biases = (", ".join(sorted(spec.biases)) or "none" for spec in (wanted, actual))
        yield "biases", source_biases, runtime_biases, "attention" if different & {"qkv", "o"} else "mlp", 0
    for layer, (source_layer, runtime_layer) in enumerate(zip(wanted.per_layer, actual.per_layer, strict=False)):
        if not _is_same_rope(source_layer.rotary, runtime_layer.rotary):
            yield (
                "RoPE",
                _describe_rope(source_layer.rotary),
                _describe_rope(runtime_layer.rotary),
                "attention",
                layer,
            )
            break
    for layer, (source, used) in enumerate(zip(wanted.scales, actual.scales, strict=False)):
        if not isclose(source, used):
            yield f"layer {layer}'s attention scale", source, used, "attention", layer
            break
    limit = emulator.options.max_length  # a window that no sequence reaches has no effect
    for layer, windows in enumerate(zip(wanted.windows, actual.windows, strict=False)):
        if len({min(window or limit, limit) for window in windows}) > 1:
            yield f"layer {layer}'s attention window", windows[0] or "none", windows[1] or "none", "attention", layer
            break


def _is_same_rope(first: Rotary | None, second: Rotary | None) -> bool:
    if first is None or second is None:
        return first is second
    if (first.dim, first.interleaved) != (second.dim, second.interleaved):
        return False
    pairs = zip((first.gain, *first.frequencies), (second.gain, *second.frequencies), strict=True)
    return all(isclose(a, b, rel_tol=2**-22) for a, b in pairs)  # two roundings in fp32


def _describe_rope(rotary: Rotary | None) -> str:
    if rotary is None:
        return "none"
    scaling = f" with the scaling {rotary.scaling}" if rotary.scaling else ""
    return f"base {rotary.base:g} on {rotary.dim} channels{scaling}"
