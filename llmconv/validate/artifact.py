"""The artifact under test, and what it should hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from llmconv.convert.plan import Name, Plan
from llmconv.convert.repairs import Repairs
from llmconv.options import Options
from llmconv.policies.binding import Source
from llmconv.policies.rounding import rounded
from llmconv.reference.rounding import Rounding
from llmconv.targets.base import AnySource, Foreign
from llmconv.targets.planning import make_plan


@dataclass(frozen=True)
class ArtifactUnderTest:
    """A folder, its source, and the plan that leads from the one to the other."""

    source: AnySource
    folder: Path
    plan: Plan  # what the folder should hold
    replan: Callable[[Source], Plan]
    foreign: bool = False  # not written by llmconv, so stored dtypes and surplus tensors are the runtime's business
    rounding: Rounding | None = None  # where it is not the one in the runtime's traits

    @staticmethod
    def converted(source: AnySource, folder: Path, options: Options, repairs: Repairs) -> "ArtifactUnderTest":
        """An artifact that llmconv wrote with these options and repairs."""
        replan = partial(make_plan, options=options, repairs=repairs)
        return ArtifactUnderTest(source, folder, replan(source), replan)

    @staticmethod
    def from_another_tool(source: Source, folder: Path, found: Foreign) -> "ArtifactUnderTest":
        """A folder with no manifest, as its target describes it."""
        replan = found.replan or partial(make_plan, options=found.options, repairs=Repairs())
        return ArtifactUnderTest(source, folder, replan(source), replan, foreign=True, rounding=found.rounding)

    def unrounded(self, names: set[Name], rounding: Rounding) -> dict[Name, Callable[[], Tensor]]:
        """Those of `names` that a rewrite computes, replayed from the rounded source and left in f32.

        A rewrite rounds differently from its source, so the logic check runs on these.
        """
        assert isinstance(self.source, Source)
        outputs = self.replan(rounded(self.source, rounding)).outputs()
        return {o.name: replace(o, dtype=torch.float32).load for o in outputs if o.value.computed and o.name in names}
