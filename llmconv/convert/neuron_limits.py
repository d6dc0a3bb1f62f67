"""Which of the Neuron library's classes can compute a spec, and at which degrees and lengths."""

from llmconv.errors import UnsupportedError
from llmconv.policies.spec import Spec
from llmconv.runtimes.deepspeed.kernel_limits import model_obstacle
from llmconv.runtimes.neuron.classes import CLASSES, NeuronClass

_BIASES = {"qkv": "QKV", "o": "attention output", "mlp": "MLP", "head": "head"}


def refusal(reason: str, advice: str) -> UnsupportedError:
    return UnsupportedError("neuron-cannot-compute", f"{reason} {advice}")


def choose_class(model_type: str, spec: Spec, keep_architecture: bool) -> NeuronClass:
    """The family's own class, or failing that the first of the same build. Raises if it cannot compute the spec."""
    elsewhere = (
        "DeepSpeed cannot compute it either: serve it with transformers."
        if model_obstacle(spec)
        else "Use `llmconv deepspeed`."
    )
    if keep_architecture and model_type not in CLASSES:
        raise refusal(f"The Neuron library has no class for {model_type}.", "Leave out --keep-architecture.")
    if model_type in CLASSES and (keep_architecture or model_type != "gptj"):
        chosen = CLASSES[model_type]
    else:
        build = (spec.norm, spec.positions, bool(spec.experts))
        alike = [entry for entry in CLASSES.values() if (entry.norm, entry.positions, entry.experts) == build]
        if not alike or spec.gated != (spec.norm == "rms"):
            raise refusal(f"The Neuron library has no class that is built like {model_type}.", elsewhere)
        chosen = alike[0]
    if reason := _obstacle(chosen, spec):
        native = CLASSES.get(model_type, chosen)
        advice = elsewhere if _obstacle(native, spec) else f"--keep-architecture writes it for {native.name} instead."
        raise refusal(f"{chosen.name} {reason}.", advice)
    return chosen


def _obstacle(entry: NeuronClass, spec: Spec) -> str | None:
    as_neox = spec.wiring == "parallel-shared-norm" and entry.wiring == "parallel"
    if spec.wiring != entry.wiring and not as_neox:
        return f"computes only a {entry.wiring} residual, and this model's is {spec.wiring}"
    if spec.projected_dim or not spec.final_norm:
        return "needs a final norm, and an embedding as wide as the layers"
    if ("gelu_tanh" if spec.activation == "gelu_erf" else spec.activation) not in entry.activations:
        return f"has no {spec.activation} activation, only {', '.join(entry.activations)}"
    if lost := spec.biases - entry.biases - ({"head"} if as_neox else set()):
        return f"would silently drop this model's {' and '.join(_BIASES[name] for name in sorted(lost))} biases"
    if spec.heads * spec.head_dim != spec.hidden:
        return f"needs heads times head size ({spec.heads} x {spec.head_dim}) to equal the hidden size ({spec.hidden})"
    if spec.rotary and spec.rotary.scaling and spec.rotary.scaling["rope_type"] not in entry.rope_scalings:
        return f"has no {spec.rotary.scaling['rope_type']} rope scaling"
    if entry.model_type == "gptj" and spec.intermediate != 4 * spec.hidden:
        return f"assumes an MLP four times the hidden size, and this model's is {spec.intermediate}"
    return None


def longest(entry: NeuronClass, spec: Spec) -> int | None:
    """The most positions that the class computes exactly. One with no windows is right only inside the smallest."""
    windows = [] if entry.windows else spec.windows
    return min(filter(None, [spec.max_positions, *windows]), default=None)


def degree_obstacle(entry: NeuronClass, spec: Spec, degree: int) -> str | None:
    if not entry.pads and (spec.heads % degree or spec.intermediate % degree):
        return f"{entry.name} needs the degree to divide {spec.heads} heads and {spec.intermediate} MLP units."
    if spec.experts and spec.experts % degree and degree % spec.experts:
        return f"{entry.name} needs the degree to divide the {spec.experts} experts, or be a multiple of them."
    if spec.experts and degree > spec.experts and spec.intermediate % (degree // spec.experts):
        ranks = degree // spec.experts
        return f"{entry.name} would silently mix experts: {ranks} ranks cannot share {spec.intermediate} units."
    return None
