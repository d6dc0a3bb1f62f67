"""What a model computes, in terms that name no family and no runtime."""

from dataclasses import dataclass, field
from typing import Any, Literal

from llmconv.report import Place

Shape = tuple[int, ...]
Wiring = Literal[
    "sequential",  # h = x + attention(norm(x)); y = h + mlp(norm(h))
    "parallel",  # y = x + attention(norm(x)) + mlp(norm(x)), with two norms
    "parallel-shared-norm",  # the same with one norm
    "post-norm",  # h = norm(x + attention(x)); y = norm(h + mlp(h))
    "normed-residual",  # sequential, but each residual is the norm's output
]

ATTENTION_PARTS = ("attn_norm", "q", "k", "v", "o")
EMBEDDING_PARTS = ("embed", "positions", "embed_norm", "project_in")
TABLES_AND_NORMS = ("embed", "positions", "embed_norm", "attn_norm", "mlp_norm", "final_norm")


@dataclass(frozen=True)
class Rotary:
    """Turns the first `dim` channels of each head's query and key by position times frequency."""

    dim: int
    base: float
    interleaved: bool  # channels pair as (0, 1), (2, 3)...; otherwise as (0, dim/2), (1, dim/2 + 1)...
    scaling: dict[str, Any] | None  # as transformers 4 spells `rope_scaling`
    frequencies: tuple[float, ...] = field(repr=False)  # after scaling
    gain: float = 1.0  # multiplies the cosine and the sine


@dataclass(frozen=True, kw_only=True)
class Spec:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    max_positions: int | None
    norm: Literal["layer", "rms"] = "layer"
    eps: float
    activation: str  # gelu_tanh, gelu_erf, relu, silu, or the config's own name for any other
    wiring: Wiring = "sequential"
    positions: Literal["learned", "rotary", "alibi"]
    rotary: Rotary | None = None
    position_offset: int = 0  # rows at the top of a learned table that no position uses
    scales: tuple[float, ...]  # for each layer, the factor on q.k
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees, itself included
    biases: frozenset[str]  # of qkv, o, mlp and head
    gated: bool = False
    experts: int = 0
    experts_per_token: int = 0
    norm_affine: bool = True
    embed_norm: bool = False
    final_norm: bool = True
    projected_dim: int | None = None  # the width of the embedding and the head, where it is not `hidden`
    tied: bool

    def end_shapes(self) -> dict[str, Shape]:
        """The roles outside the layers. Every matrix is [out, in]."""
        width = self.projected_dim or self.hidden
        shapes: dict[str, Shape] = {"embed.weight": (self.vocab, width)}
        if self.positions == "learned":
            shapes["positions.weight"] = ((self.max_positions or 0) + self.position_offset, self.hidden)
        if self.embed_norm:
            shapes |= self._norm("embed_norm")
        if self.projected_dim:
            shapes |= {"project_in.weight": (self.hidden, width), "project_out.weight": (width, self.hidden)}
        if self.final_norm:
            shapes |= self._norm("final_norm")
        return shapes | self._linear("head", self.vocab, width, "head")

    def layer_shapes(self) -> dict[str, Shape]:
        """The roles in each layer."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = self._norm("attn_norm")
        for part, rows in (("q", queries), ("k", keys), ("v", keys)):
            shapes |= self._linear(part, rows, self.hidden, "qkv")
        shapes |= self._linear("o", self.hidden, queries, "o")
        if self.wiring != "parallel-shared-norm":
            shapes |= self._norm("mlp_norm")
        if self.experts:
            shapes["router.weight"] = (self.experts, self.hidden)
        for prefix in [f"expert{number}_" for number in range(self.experts)] or [""]:
            for part in ("gate", "up") if self.gated else ("up",):
                shapes |= self._linear(prefix + part, self.intermediate, self.hidden, "mlp")
            shapes |= self._linear(prefix + "down", self.hidden, self.intermediate, "mlp")
        return shapes

    def parameters(self) -> int:
        counts = [
            sum(shape[0] * (shape[1] if len(shape) > 1 else 1) for shape in shapes.values())
            for shapes in (self.end_shapes(), self.layer_shapes())
        ]
        head = self.vocab * (self.projected_dim or self.hidden)
        return counts[0] + self.layers * counts[1] - (head if self.tied else 0)

    def _norm(self, part: str) -> dict[str, Shape]:
        leaves = ("weight", "bias") if self.norm == "layer" else ("weight",)
        return {f"{part}.{leaf}": (self.hidden,) for leaf in leaves if self.norm_affine}

    def _linear(self, part: str, rows: int, columns: int, bias: str) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {f"{part}.weight": (rows, columns)}
        return shapes | ({f"{part}.bias": (rows,)} if bias in self.biases else {})


def is_linear(role: str) -> bool:
    """Whether a role is a matrix product's weight or bias, and so neither a table nor a norm."""
    return role.partition(".")[0] not in TABLES_AND_NORMS


def place_of(role: str, layer: int | None) -> Place:
    part = role.partition(".")[0]
    if layer is None:
        return Place(stage="embedding" if part in EMBEDDING_PARTS else "head")
    return Place(stage="attention" if part in ATTENTION_PARTS else "mlp", layer=layer)
