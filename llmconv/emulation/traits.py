"""All that validation knows of a runtime."""

from dataclasses import dataclass

from llmconv.reference.rounding import Rounding

CENTRE_KEYS, CENTRE_HEAD = "centre-keys", "centre-head"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How a runtime behaves on one artifact. Its evidence levels are in the artifact's options."""

    hardware: str  # what only a device check runs, as the report names it
    rounding: Rounding  # the casts that the weights of llmconv's own artifact go through
    mask_fill: float  # the score of a masked slot, which no runtime sets to minus infinity
    half_scores: bool = True  # attention scores are stored at the artifact's dtype
    fixed_eps: bool = False  # the norm epsilon is the runtime's own, whatever the config says
    rows: int | None = None  # the only batch size that it takes, or None for any
    shortest_prompt: int = 1  # after which it gives the right logits
    longest_prompt: int | None = None  # that can be checked; longer rows are probed by decoding
    prompt_logits: bool = True  # it gives logits inside a prompt, and not only after its last token
    left_padding: bool = True  # it honours padding on the left
    boundaries: tuple[int, ...] = ()  # the lengths at which it changes to another graph or kernel
    repairs: frozenset[str] = frozenset()  # those that it can hold, and that could help it


def doublings(first: int, limit: int) -> list[int]:
    """`first`, twice that and so on below `limit`, and then `limit`: the usual boundaries."""
    return [size for shift in range(limit.bit_length()) if (size := first << shift) < limit] + [limit]
