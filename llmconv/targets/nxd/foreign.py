"""What to expect of rank files that AWS's own tools wrote."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.errors import ArtifactError, InputError, UnsupportedError
from llmconv.options import parse_dtype
from llmconv.policies.binding import Source
from llmconv.policies.features import in_words
from llmconv.policies.spec import Spec
from llmconv.report import Finding, Place
from llmconv.targets.base import CannotCompute, Foreign
from llmconv.targets.nxd.config import NEURON_CONFIG
from llmconv.targets.nxd.layout import Layout
from llmconv.targets.nxd.limits import FEATURES, choose_class, lacking, longest
from llmconv.targets.nxd.loading import Recipe
from llmconv.targets.nxd.options import NxdOptions
from llmconv.targets.nxd.plan import plan_as_it_is, plan_nxd
from llmconv.targets.nxd.reading import Saved, read_saved, rejected

# Each option's name among the library's settings, and its default there.
_SETTINGS = {
    "degree": ("tp_degree", 1),
    "dtype": ("torch_dtype", "bfloat16"),
    "max_length": ("seq_len", 128),
    "batch_size": ("batch_size", 1),
}


def describe_foreign(folder: Path, source: Source, given: Mapping[str, Any]) -> Foreign:
    """What the folder should hold, for the class and the settings in its neuron_config.json."""
    saved, spec = read_saved(folder), source.model.spec
    if switched_on := saved.switched_on():
        raise InputError(
            "cannot-check",
            f"{folder} was sharded with {', '.join(switched_on)}, and llmconv checks only the default layout. "
            "Shard it again without, or convert the source with `llmconv nxd`.",
        )
    options = _options(folder, saved, given)
    if options.max_length > (spec.max_positions or options.max_length):
        limit = spec.max_positions
        raise InputError("bad-option", f"The source has {limit} positions. Use --max-tokens {limit} or less.")
    if spec.features() - FEATURES or not saved.model_class.is_built_like(spec):
        raise ArtifactError(
            "other-model", f"{saved.model_class.name} is not built like a {source.model_type} model. Check --source."
        )
    recipe = Recipe(saved.model_class, options, saved.samples_on_device)

    def as_sharded(other: Source) -> Plan:
        return plan_as_it_is(other.model, Layout(other.model.spec, options.degree), recipe)

    def as_converted(other: Source) -> Plan:
        return replace(plan_nxd(other, options, Repairs()), load_lines=recipe.lines)

    converted = _follows_llmconv(source, saved, options)
    findings = [*_settings_findings(saved, options), *([] if converted else _ignored(spec, saved, options))]
    return Foreign(options=options, findings=findings, replan=as_converted if converted else as_sharded)


def _options(folder: Path, saved: Saved, given: Mapping[str, Any]) -> NxdOptions:
    """The rank files fix the degree and the dtype. The user may compile them for another length or batch."""
    fields = {name: saved.settings.get(key, default) for name, (key, default) in _SETTINGS.items()}
    try:
        own = NxdOptions.checked(**fields | {"dtype": parse_dtype(fields["dtype"])})
    except InputError as error:
        raise rejected(folder / NEURON_CONFIG, error.message.rstrip(".")) from None
    for name in ("degree", "dtype"):
        if given.get(name, value := getattr(own, name)) != value:
            message = f"{folder} was sharded with {_SETTINGS[name][0]} {value}. Leave out {own.flag(name)}."
            raise InputError("bad-option", message)
    return NxdOptions.checked(**own.model_dump() | dict(given))


def _follows_llmconv(source: Source, saved: Saved, options: NxdOptions) -> bool:
    """Whether the folder has the class and the sizes that llmconv would give it, and so needs the same rewrites."""
    with suppress(CannotCompute, UnsupportedError):
        model_class = choose_class(source.model.spec)
        if model_class == saved.model_class and options.max_length <= (longest(model_class, source.model.spec) or 0):
            return plan_nxd(source, options, Repairs()).spec.vocab == saved.spec.vocab
    return False


def _ignored(spec: Spec, saved: Saved, options: NxdOptions) -> Iterator[Finding]:
    lacked = lacking(saved.model_class, spec) - {"rotary.gain", "window.varies"}
    if all((window or options.max_length) >= options.max_length for window in spec.windows):
        lacked -= {"window"}
    for feature in sorted(lacked):
        what = "rope scaling" if feature.startswith("rotary.scaling") else in_words(feature)
        yield Finding(
            code="class-ignores",
            severity="error",
            message=f"{saved.model_class.name} ignores {'sliding windows' if feature == 'window' else what}, which "
            "the source has, and gives other logits without a warning. `llmconv nxd` writes the model for a class "
            "that computes it, or says what would work.",
            check="structure",
        )


def _settings_findings(saved: Saved, options: NxdOptions) -> Iterator[Finding]:
    if not saved.settings.get("save_sharded_checkpoint"):
        message = (
            f"{NEURON_CONFIG} has save_sharded_checkpoint off, so the library passes over the rank files and shards a "
            "source as it loads. The rank files were checked: turn it on to use them."
        )
        yield Finding(code="ranks-unused", severity="warning", message=message)
    if masked := -saved.spec.vocab % options.degree:
        fault = (
            f"{options.degree} ranks do not divide the vocabulary of {saved.spec.vocab:,}, so when the host samples, "
            f"the library masks real tokens: the last {masked}."
        )
        if saved.samples_on_device:
            message = f"{fault} This folder samples on the device, which is right: keep on_device_sampling_config."
            yield Finding(code="masked-tokens", severity="warning", message=message)
        else:
            message = f"{fault} Set on_device_sampling_config, or use `llmconv nxd`, which pads the vocabulary."
            place = Place(stage="head")
            yield Finding(code="masked-tokens", severity="error", message=message, check="structure", place=place)
