"""The DeepSpeed target: each rank's slices of each layer, in the layout of the inference kernels."""

from collections.abc import Iterator
from math import lcm
from typing import Any

from llmconv.convert import rewrites
from llmconv.convert.plan import Output, Plan, WeightFile
from llmconv.convert.repairs import Repairs, repaired
from llmconv.dtypes import TORCH_DTYPES, long_name, short_name
from llmconv.errors import UnsupportedError
from llmconv.options import Options
from llmconv.policies import policy_for
from llmconv.policies.binding import Source
from llmconv.policies.model import Lazy, Model, Roles, joined
from llmconv.policies.spec import Spec, is_linear, place_of
from llmconv.report import Finding, Rewrite
from llmconv.runtimes.deepspeed import bounds, recipe
from llmconv.runtimes.deepspeed.files import NON_TP, QKV_BIAS, STOCK_JSON, part_name, rank_shapes
from llmconv.runtimes.deepspeed.kernel_limits import MAX_TOKENS, degree_obstacle, model_obstacle
from llmconv.runtimes.files import CONFIG, Name


def degrees(spec: Spec) -> list[int]:
    return [degree for degree in range(1, spec.heads + 1) if not degree_obstacle(spec, degree)]


def longest(spec: Spec) -> int:
    return min(spec.max_positions or MAX_TOKENS, MAX_TOKENS)


def refuse_what_kernels_lack(spec: Spec) -> None:
    if reason := model_obstacle(spec):
        raise _refusal(f"DeepSpeed cannot compute this model. {reason}")


def plan_deepspeed(source: Source, options: Options, repairs: Repairs) -> Plan:
    spec, degree, dtype = source.model.spec, options.degree, TORCH_DTYPES[options.dtype]
    refuse_what_kernels_lack(spec)
    if reason := degree_obstacle(spec, degree):
        raise _refusal(f"--mp {degree} will not do: {reason} Use --mp {', '.join(map(str, degrees(spec)))}.")
    if options.max_length > longest(spec):
        owner = "The model has" if longest(spec) == spec.max_positions else "DeepSpeed's softmax kernel takes"
        raise _refusal(f"{owner} {longest(spec)} positions at most. Use --max-tokens {longest(spec)} or less.")

    model, applied = rewrites.repeat_kv_heads(source.model, lcm(spec.kv_heads, degree))
    if spec.wiring == "post-norm":
        why = "The two norms change places, and the MLP's output is multiplied by the degree, as the kernels need."
        applied.append(Rewrite(name="post-norm", description=why))
    if spec.norm == "layer" and (not spec.norm_affine or "mlp" not in spec.biases or _needs_output_bias(spec)):
        why = "The kernels demand biases or norm weights that this model lacks, so neutral values are written."
        applied.append(Rewrite(name="fill-slots", description=why))
    model, repair_rewrites = repaired(model, repairs)

    policy = policy_for(source.model_type)
    ends = policy.entries(Model(model.spec, model.ends, []))
    files = [
        WeightFile(NON_TP, "state-dict", [Output(Name(e.key), place_of(e.role, None), e.value, dtype) for e in ends])
    ]
    for index, roles in enumerate(model.layers):
        for rank in range(degree):
            outputs = [
                Output(Name(policy.layer_prefix(index) + name, rank), place_of(role, index), value, dtype)
                for name, role, value in _parameters(roles, model.spec, rank, degree)
            ]
            files.append(WeightFile(part_name(rank, index), "state-dict", outputs))

    # The stock loader has no place for a QKV bias in a family that has none, and would drop it without a word.
    stock = repairs.key_means is None or "qkv" in spec.biases
    documents = {CONFIG: _config(source, model.spec, options)} | repairs.documents()
    if stock:
        documents[STOCK_JSON] = _stock_json(spec, options, [file.path for file in files[1:]])
    findings = list(_forced_casts(source.model, options))
    if reason := bounds.refusal(model.spec, options):  # at run time the loader says the same
        findings.append(Finding(code="emulator-only", severity="warning", message=reason))
    return Plan(
        options=options,
        spec=model.spec,
        runtime_class=recipe.runtime_class(model.spec),
        rewrites=applied + repair_rewrites,
        findings=findings,
        weights=files,
        documents=documents,
        limits=recipe.limits(source.model_type, model.spec, options, stock),
        load_lines=lambda folder: recipe.load_lines(folder, source.model_type, model.spec, options, stock),
    )


def _refusal(message: str) -> UnsupportedError:
    return UnsupportedError("deepspeed-cannot-compute", message)


def _needs_output_bias(spec: Spec) -> bool:
    return "o" not in spec.biases and "attention.attn_ob" in rank_shapes(spec, 1)


def _parameters(roles: Roles, spec: Spec, rank: int, degree: int) -> Iterator[tuple[str, str, Lazy]]:
    """Each parameter's name, the role behind it, and its value on one rank.

    Biases that follow an all-reduce stay whole and undivided: the kernel takes each rank's share (gelu.cu).
    """

    def by_outputs(parts: tuple[str, ...], leaf: str, groups: int = 1) -> Lazy | None:
        found = [roles[f"{part}.{leaf}"].block(rank, degree) for part in parts if f"{part}.{leaf}" in roles]
        return (joined(found, groups) if found[1:] else found[0]).transposed() if found else None

    def by_inputs(role: str) -> Lazy:
        return roles[role].block(rank, degree, dim=1).transposed()

    # BLOOM's class alone reads q, k and v head by head (ds_attention.py).
    groups = spec.heads // degree if spec.positions == "alibi" else 1
    post_norm = spec.wiring == "post-norm"
    first, second = ("mlp_norm", "attn_norm") if post_norm else ("attn_norm", "mlp_norm")
    down = by_inputs("down.weight")
    table: dict[str, tuple[str, Lazy | None]] = {
        "norm_w": (first, roles.get(f"{first}.weight")),
        "norm_b": (first, roles.get(f"{first}.bias")),
        "attention.attn_qkvw": ("q", by_outputs(("q", "k", "v"), "weight", groups)),
        QKV_BIAS: ("q", by_outputs(("q", "k", "v"), "bias", groups)),
        "attention.attn_ow": ("o", by_inputs("o.weight")),
        "attention.attn_ob": ("o", roles.get("o.bias")),
        "mlp.attn_nw": (second, roles.get(f"{second}.weight")),
        "mlp.attn_nb": (second, roles.get(f"{second}.bias")),
        "mlp.inter_w": ("up", by_outputs(("up", "gate"), "weight")),
        "mlp.inter_b": ("up", by_outputs(("up",), "bias")),
        # A post-norm kernel takes no share of the residual, so the sum over ranks is the degree times too large.
        "mlp.output_w": ("down", rewrites.scaled(down, degree) if post_norm and degree > 1 else down),
        "mlp.output_b": ("down", roles.get("down.bias")),
    }
    demanded = rank_shapes(spec, degree)
    for name, (role, value) in table.items():
        if value or name in demanded:
            yield name, role, value or Lazy.filled(demanded[name], name.endswith("w"), down.dtype)


def _forced_casts(model: Model, options: Options) -> Iterator[Finding]:
    roles = [(role, lazy) for roles in (model.ends, *model.layers) for role, lazy in roles.items()]
    matrices = {lazy.dtype for role, lazy in roles if is_linear(role)}
    others = {lazy.dtype for role, lazy in roles if not is_linear(role)} - {TORCH_DTYPES[options.dtype]}
    if others and TORCH_DTYPES[options.dtype] in matrices:
        yield Finding(
            code="forced-cast",
            severity="info",
            message=f"The source keeps embeddings or norms in {', '.join(sorted(map(short_name, others)))}. "
            f"DeepSpeed's kernels take one dtype, so they are cast to {options.dtype}.",
        )


def _config(source: Source, spec: Spec, options: Options) -> dict[str, Any]:
    """The source's, with rope settings in the older spelling, which transformers 4 and 5 both read."""
    config = dict(source.checkpoint.raw_config)
    config.pop("dtype", None)
    config["torch_dtype"] = long_name(TORCH_DTYPES[options.dtype])
    if spec.kv_heads != source.model.spec.kv_heads:
        config["num_key_value_heads"] = spec.kv_heads
    if config.pop("rope_parameters", None) and spec.rotary and hasattr(source.checkpoint.config, "rope_parameters"):
        config["rope_scaling"] = spec.rotary.scaling
        if spec.norm == "layer":
            fraction = source.checkpoint.config.rope_parameters["partial_rotary_factor"]
            config |= {"rotary_emb_base": spec.rotary.base, "rotary_pct": fraction}
        else:
            config["rope_theta"] = spec.rotary.base
    return config


def _stock_json(spec: Spec, options: Options, parts: list[str]) -> dict[str, Any]:
    """As DeepSpeed writes it, rank varying fastest, but with no base_dir, so that the folder can be moved."""
    return {
        "type": "bloom" if spec.positions == "alibi" else "ds_model",
        "checkpoints": {"non_tp": [NON_TP], "tp": parts},
        "version": 1.0,
        "parallelization": "tp",
        "tp_size": options.degree,
        "dtype": long_name(TORCH_DTYPES[options.dtype]),
    }
