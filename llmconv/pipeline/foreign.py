"""What to expect of a folder for the Neuron library that llmconv did not write."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from llmconv.convert.neuron import plan_as_it_is
from llmconv.convert.neuron_limits import degree_obstacle
from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.dtypes import TORCH_DTYPES, short_name
from llmconv.errors import ArtifactError, InputError
from llmconv.pipeline.choices import default_length, neuron_options
from llmconv.policies import policy_for
from llmconv.policies.binding import Source
from llmconv.report import Finding
from llmconv.runtimes.neuron.files import NeuronFiles, read_settings
from llmconv.runtimes.neuron.recipe import recipe_for
from llmconv.validate.rounding import Rounding
from llmconv.validate.subject import Subject, kind_of, rounded


def foreign_subject(folder: Path, source: Source, given: dict[str, Any]) -> tuple[Subject, list[Finding]]:
    entry, spec = read_settings(folder)
    # The library takes its default length from the folder's config, and knows nothing of the source's window.
    length = default_length(spec.max_positions) if given["max_length"] is None else given["max_length"]
    options = neuron_options(source, entry, **given | {"max_length": length})
    if length > (limit := source.model.spec.max_positions or length):
        raise InputError("bad-option", f"The source has {limit} positions. Use --n-positions {limit} or less.")
    if reason := degree_obstacle(entry, spec, options.degree):
        raise ArtifactError("bad-degree", f"--tp {options.degree} will not do: {reason} Use another degree.")
    files = NeuronFiles(folder, options)

    findings = []
    if spec.windows[0] and (estimate := recipe_for(entry, spec, options).arguments.get("context_length_estimate")):
        message = (
            "With the library's default arguments, a prompt longer than the sliding window sees one token too many. "
            f"The folder was checked with context_length_estimate={estimate}, which avoids that: load it so."
        )
        findings.append(Finding(code="window-needs-argument", severity="warning", message=message))
    if policy_for(source.model_type).layer != files.policy.layer:  # only llmconv's own rewrites can be replayed
        return replace(Subject.converted(source, folder, options, Repairs()), foreign=True), findings

    rounding = _stored_rounding(files)
    harmless = {torch.float32, TORCH_DTYPES[options.dtype], source.model.layers[0]["q.weight"].dtype}
    if narrow := set(rounding.linear) - harmless:
        message = (
            f"The weights are stored as {short_name(narrow.pop())}, which is neither the source's dtype nor --amp "
            f"{options.dtype}, so they have lost precision for nothing. Convert the source again."
        )
        findings.append(Finding(code="needless-cast", severity="warning", message=message))

    def replan(other: Source) -> Plan:
        return plan_as_it_is(rounded(other, rounding).model, source.model_type, entry, options)

    return Subject(source, folder, replan(source), rounding, replan, foreign=True), findings


def _stored_rounding(files: NeuronFiles) -> Rounding:
    """The library takes any stored dtype, and casts the linear layers to amp. That first cast is the owner's choice."""
    stored: dict[str, set[torch.dtype]] = defaultdict(set)
    for key, tensor in files.index(None).items():
        if key in files.expected and tensor.dtype in TORCH_DTYPES.values():
            stored[kind_of(files.expected[key].role)].add(tensor.dtype)
    first = {kind: tuple(dtypes) if len(dtypes) == 1 else () for kind, dtypes in stored.items()}
    amp = TORCH_DTYPES[files.options.dtype]
    return Rounding(**first | {kind: (*first.get(kind, ()), amp) for kind in ("linear", "head")})
