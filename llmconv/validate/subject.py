"""What is being judged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.convert.targets import make_plan
from llmconv.dtypes import TORCH_DTYPES
from llmconv.options import Options
from llmconv.policies.binding import Source
from llmconv.policies.spec import is_linear
from llmconv.runtimes.files import Name
from llmconv.validate.rounding import Rounding


def kind_of(role: str) -> str:
    """The field of `Rounding` that applies to a role."""
    part = role.partition(".")[0]
    return {"embed": "embedding", "head": "head"}.get(part, "linear" if is_linear(role) else "other")


def rounded(source: Source, rounding: Rounding) -> Source:
    return replace(source, model=source.model.rounded(lambda role: getattr(rounding, kind_of(role))))


@dataclass(frozen=True)
class Subject:
    source: Source
    folder: Path
    plan: Plan  # what the folder should hold
    rounding: Rounding
    replan: Callable[[Source], Plan]
    foreign: bool = False  # not written by llmconv, so stored dtypes and surplus tensors are the library's business

    @staticmethod
    def converted(source: Source, folder: Path, options: Options, repairs: Repairs) -> "Subject":
        cast = (TORCH_DTYPES[options.dtype],)
        rounding = Rounding(cast, cast, cast, cast) if options.target == "deepspeed" else Rounding(cast, cast)

        def replan(other: Source) -> Plan:
            return make_plan(other, options, repairs)

        return Subject(source, folder, replan(source), rounding, replan)

    def unrounded(self, names: set[Name]) -> dict[Name, Callable[[], Tensor]]:
        """Those of `names` that a rewrite computes, replayed from the rounded source and left in f32.

        A rewrite rounds differently from its source, so the logic check runs on these.
        """
        outputs = self.replan(rounded(self.source, self.rounding)).outputs()
        return {o.name: replace(o, dtype=torch.float32).load for o in outputs if o.value.computed and o.name in names}
