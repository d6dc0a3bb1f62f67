"""What DeepSpeed's inference kernels cannot compute. File names in comments are DeepSpeed's."""

from llmconv.policies.spec import Spec

MAX_TOKENS = 8192  # softmax.cu holds a row of scores in fixed registers
MAX_RANK_WIDTH = 8192  # transform.cu launches a thread for every eight channels
VECTOR = 8  # the kernels load eight values at a time


def obstacle(spec: Spec, degree: int) -> str | None:
    """Why the kernels cannot compute this spec from files cut `degree` ways, and what would work."""
    return model_obstacle(spec) or degree_obstacle(spec, degree) or _uneven_groups(spec, degree)


def model_obstacle(spec: Spec) -> str | None:
    activations = (
        ("gelu_tanh", "gelu_erf") if spec.wiring == "parallel-shared-norm" else ("gelu_tanh", "gelu_erf", "relu")
    )
    if spec.experts:
        return "Its kernels have no gated mixture of experts. Use `llmconv neuron`."
    if spec.wiring == "normed-residual":
        return "Its kernels cannot take the residual from the norm's output. Serve this model with transformers."
    if spec.activation not in (("silu",) if spec.gated else activations):
        return f"Its kernels for this kind of MLP lack the activation {spec.activation}. Serve it with transformers."
    if spec.gated and "mlp" in spec.biases:
        return "Its gated MLP kernel takes no biases. Serve this model with transformers."
    if spec.heads * spec.head_dim != spec.hidden:
        return (
            f"Its kernels need heads times head size ({spec.heads} x {spec.head_dim}) to equal the hidden size "
            f"({spec.hidden}). Serve this model with transformers."
        )
    if spec.head_dim % VECTOR or spec.intermediate % VECTOR:
        return (
            f"Its kernels need the head size ({spec.head_dim}) and the MLP width ({spec.intermediate}) to be "
            f"multiples of {VECTOR}. Try `llmconv neuron`."
        )
    return None


def degree_obstacle(spec: Spec, degree: int) -> str | None:
    if spec.heads % degree:
        return f"{degree} ranks cannot share {spec.heads} attention heads."
    if spec.intermediate % (degree * VECTOR):
        return f"{degree} ranks cannot share {spec.intermediate} MLP units in multiples of {VECTOR}."
    if spec.hidden // degree > MAX_RANK_WIDTH:
        return f"Each rank would hold {spec.hidden // degree} channels, and its kernels take {MAX_RANK_WIDTH} at most."
    return None


def _uneven_groups(spec: Spec, degree: int) -> str | None:
    return f"{degree} ranks cannot share {spec.kv_heads} key-value heads." if spec.kv_heads % degree else None
