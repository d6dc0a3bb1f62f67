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
from llmconv.runtimes.files import Name
from llmconv.validate.rounding import Rounding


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
        dtype = TORCH_DTYPES[options.dtype]
        rounding = Rounding(dtype, dtype if options.target == "deepspeed" else None)

        def replan(other: Source) -> Plan:
            return make_plan(other, options, repairs)

        return Subject(source, folder, replan(source), rounding, replan)

    def unrounded(self, names: set[Name]) -> dict[Name, Callable[[], Tensor]]:
        """Those of `names` that a rewrite computes, replayed from the rounded source and left in f32.

        A rewrite rounds differently from its source, so the logic check runs on these.
        """
        model = self.source.model.rounded(self.rounding.linear, self.rounding.other)
        outputs = self.replan(replace(self.source, model=model)).outputs()
        return {o.name: replace(o, dtype=torch.float32).load for o in outputs if o.value.computed and o.name in names}
