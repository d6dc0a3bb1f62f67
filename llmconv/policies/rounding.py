"""Applies the casts of a `Rounding` to a source's roles."""

from dataclasses import replace

from llmconv.policies.binding import Source
from llmconv.policies.roles import part_of
from llmconv.reference.rounding import Rounding


def rounding_field(role: str) -> str:
    """The name of the field of `Rounding` that applies to a role."""
    kind = part_of(role).kind
    return "other" if kind in ("table", "norm") else kind


def rounded(source: Source, rounding: Rounding) -> Source:
    """The source with every weight rounded as it is on its way into the runtime."""
    return replace(source, model=source.model.rounded(lambda role: getattr(rounding, rounding_field(role))))
