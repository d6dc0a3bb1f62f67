"""What DeepSpeed's inference kernels can compute, and at which degrees. File names in comments are DeepSpeed's."""

from llmconv.policies.features import in_words
from llmconv.policies.spec import Spec

MAX_TOKENS = 8192  # softmax.cu holds a row of scores in fixed registers
MAX_RANK_WIDTH = 8192  # transform.cu launches a thread for every eight channels
VECTOR = 8  # the kernels load eight values at a time

FEATURES = frozenset(
    {
        *("norm=layer", "norm=rms", "norm_affine=False", "embed_norm", "final_norm=False"),
        *("wiring=sequential", "wiring=parallel", "wiring=parallel-shared-norm", "wiring=post-norm"),
        *("activation=gelu_tanh", "activation=gelu_erf", "activation=relu", "activation=silu", "gated"),
        *("positions=learned", "position_offset", "positions=alibi", "positions=rotary"),
        *("rotary", "rotary.partial", "rotary.interleaved", "rotary.gain"),
        *("rotary.scaling=linear", "rotary.scaling=llama3", "rotary.scaling=yarn"),
        *("biases=qkv", "biases=o", "biases=mlp", "biases=head"),
        *("kv_heads", "scale", "window", "window.varies", "projected_dim", "tied"),
    }
)


def obstacle(spec: Spec, degree: int) -> str | None:
    """Why the kernels cannot compute this spec from files cut `degree` ways, or None if they can."""
    if unclaimed := spec.features() - FEATURES:
        return f"Its kernels cannot compute {', '.join(sorted(map(in_words, unclaimed)))}."
    return model_obstacle(spec) or degree_obstacle(spec, degree) or _kv_heads_obstacle(spec, degree)


def model_obstacle(spec: Spec) -> str | None:
    """Why the kernels cannot compute this combination of features, each of which they have."""
    if spec.gated != (spec.norm == "rms"):
        return "Its kernels have a gated MLP only with RMS norms, and a plain one only with LayerNorm."
    if spec.norm == "rms" and (spec.wiring != "sequential" or not spec.norm_affine):
        return "Its RMS kernels need a sequential residual, and norms with weights."
    plain = ("gelu_tanh", "gelu_erf") if spec.wiring == "parallel-shared-norm" else ("gelu_tanh", "gelu_erf", "relu")
    if spec.activation not in (("silu",) if spec.gated else plain):
        return f"Its kernels for this kind of MLP lack the activation {spec.activation}."
    if spec.gated and "mlp" in spec.biases:
        return "Its gated MLP kernel takes no biases."
    if spec.positions == "alibi" and spec.kv_heads != spec.heads:
        return "Its ALiBi attention has no grouped queries."
    if spec.head_dim % VECTOR or spec.intermediate % VECTOR:
        return (
            f"Its kernels need the head size ({spec.head_dim}) and the MLP width ({spec.intermediate}) to be "
            f"multiples of {VECTOR}."
        )
    return None


def degree_obstacle(spec: Spec, degree: int) -> str | None:
    """Why the kernels cannot cut this model `degree` ways, or None if they can."""
    if spec.heads % degree:
        return f"{degree} ranks cannot share {spec.heads} attention heads."
    if spec.intermediate % (degree * VECTOR):
        return f"{degree} ranks cannot share {spec.intermediate} MLP units in multiples of {VECTOR}."
    if spec.hidden // degree > MAX_RANK_WIDTH:
        return f"Each rank would hold {spec.hidden // degree} channels, and its kernels take {MAX_RANK_WIDTH} at most."
    return None


def _kv_heads_obstacle(spec: Spec, degree: int) -> str | None:
    return f"{degree} ranks cannot share {spec.kv_heads} key-value heads." if spec.kv_heads % degree else None
