"""Gives a model to a target, and refuses whatever that target has not claimed or has not written."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.emulation.emulator import Emulator
from llmconv.emulation.files import ArtifactFiles
from llmconv.errors import UnsupportedError
from llmconv.options import DEFAULT_LENGTH, Options
from llmconv.policies.binding import Source
from llmconv.policies.features import in_words
from llmconv.policies.model import Model
from llmconv.policies.spec import Spec
from llmconv.targets import checkpoint_targets, role_targets, target_named
from llmconv.targets.base import CPU, AnySource, CannotCompute, CheckpointTarget, Fit, Target


def fit_of(model_type: str, spec: Spec, options: Options) -> Fit:
    """How the options' target computes this model. Raises `UnsupportedError`, with what would work, if it cannot."""
    try:
        return _fit(_role_target(options), model_type, spec, options)
    except CannotCompute as error:
        others = _other_targets(model_type, spec, options)
        elsewhere = f"Use {others}." if others else " ".join(target.offer for target in checkpoint_targets())
        raise _refusal(options, f"{error.reason} {error.advice or elsewhere}") from None


def default_length(limit: int | None) -> int:
    """The length to convert for, where the user names none and the model allows `limit`."""
    return min(limit or DEFAULT_LENGTH, DEFAULT_LENGTH)


def choose_options(target: Target | CheckpointTarget, source: AnySource, given: Mapping[str, Any]) -> Options:
    """The fields that the user gave, and a default for each of the others."""
    if isinstance(target, CheckpointTarget):
        dtype = given.get("dtype") or target.stored_dtype(source.checkpoint)
        length = default_length(target.max_length(source.checkpoint.config))
        return target.Options.checked(**{"max_length": length, **given, "dtype": dtype})
    assert isinstance(source, Source)
    spec = source.model.spec
    fit = fit_of(source.model_type, spec, target.Options.checked(**{"dtype": "f32", **given}))
    dtype = given.get("dtype") or source.stored_dtype(target.Options.flag("dtype"))
    options = target.Options.checked(**{"max_length": default_length(fit.max_length), **given, "dtype": dtype})
    return options.model_copy(update={"degree": target.choose_degree(spec, fit, options, given.get("degree"))})


def make_plan(source: AnySource, options: Options, repairs: Repairs) -> Plan:
    """The artifact as lazy data. Reads no weights. Raises `UnsupportedError` for what the runtime would get wrong."""
    if isinstance(target := target_named(options.target), CheckpointTarget):
        return target.plan(source.checkpoint, options)
    assert isinstance(source, Source)
    model_type, spec = source.model_type, source.model.spec
    fit = fit_of(model_type, spec, options)
    if reason := fit.degree_obstacle(options.degree):
        flag = options.flag("degree")
        advice = f"Use {flag} {', '.join(map(str, fit.degrees))}."
        raise _refusal(options, f"{flag} {options.degree} will not do: {reason} {advice}")
    if fit.max_length and options.max_length > fit.max_length:
        flag, others = options.flag("max_length"), _other_targets(model_type, spec, options, options.max_length)
        raise _refusal(
            options,
            f"{fit.length_cause} {fit.max_length} positions, so {flag} {options.max_length} is too many. "
            f"Use {flag} {fit.max_length} or less{f', or {others}' if others else ''}.",
        )
    model = source.model.labelled()
    plan = target.plan(replace(source, model=model), options, repairs)
    _require_every_role(model, plan)
    return plan


def open_emulator(folder: Path, options: Options, device: torch.device = CPU) -> Emulator:
    """The emulator of the options' target, on the files in `folder`."""
    return _role_target(options).open(folder, options, device)


def open_files(folder: Path, options: Options) -> ArtifactFiles:
    """The files in `folder`, as the loader of the options' target finds them."""
    target = target_named(options.target)
    return target.files(folder, options) if isinstance(target, CheckpointTarget) else target.open(folder, options).files


def _role_target(options: Options) -> Target:
    target = target_named(options.target)
    assert isinstance(target, Target)
    return target


def _fit(target: Target, model_type: str, spec: Spec, options: Options) -> Fit:
    if unclaimed := spec.features() - target.features:
        raise CannotCompute(
            f"{options.title} cannot compute a model with {', '.join(sorted(map(in_words, unclaimed)))}."
        )
    fit = target.fit(model_type, spec, options)
    if not fit.degrees:
        raise CannotCompute(f"{options.title} cannot compute this model at any degree. {fit.degree_obstacle(1)}")
    return fit


def _other_targets(model_type: str, spec: Spec, options: Options, length: int = 1) -> str:
    """The commands of the other targets that would take this model at this length, or nothing."""
    commands = []
    for target in role_targets():
        with suppress(CannotCompute):
            longest = _fit(target, model_type, spec, target.Options(dtype=options.dtype)).max_length
            if target.name != options.target and length <= (longest or length):
                commands.append(f"`llmconv {target.name}`")
    return " or ".join(commands)


def _require_every_role(model: Model, plan: Plan) -> None:
    written = {label for output in plan.outputs() for label in output.value.sources}
    for (layer, role), lazy in model.by_label().items():
        if (layer, role) not in written and role not in plan.dropped:
            raise _refusal(
                plan.options,
                f"{plan.options.title} has no place for {lazy.origin}, the model's {role}, and would run without it. "
                "Serve this model with transformers.",
            )


def _refusal(options: Options, message: str) -> UnsupportedError:
    return UnsupportedError(f"{options.target}-cannot-compute", message)
