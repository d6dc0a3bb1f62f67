"""Fills in the options that the user left open."""

from typing import Any

from pydantic import ValidationError

from llmconv.convert import deepspeed, neuron_limits
from llmconv.errors import InputError
from llmconv.options import DEFAULT_LENGTH, Options, parse_dtype
from llmconv.policies.binding import Source
from llmconv.runtimes.neuron.classes import NeuronClass
from llmconv.runtimes.neuron.instances import choose_degree

_FLAGS = {
    "neuron": {"degree": "--tp", "max_length": "--n-positions"},
    "deepspeed": {"degree": "--mp", "max_length": "--max-tokens"},
}


def checked(**fields: Any) -> Options:
    """Options from the fields that are not None."""
    try:
        options = Options(**{name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        flag = _FLAGS[fields["target"]].get(name, f"--{name.replace('_', '-')}")
        raise InputError("bad-option", f"{flag} {first['input']!r}: {first['msg']}.") from None
    if options.target == "neuron" and options.max_length < 2:
        raise InputError("bad-option", "--n-positions 1: the library needs at least 2.")
    return options


def neuron_options(source: Source, entry: NeuronClass, **given: Any) -> Options:
    spec = source.model.spec
    options = _with_defaults(source, "neuron", neuron_limits.longest(entry, spec), given)
    if options.instance is None:
        return options
    degree = choose_degree(
        options.instance,
        spec,
        options.dtype,
        options.max_length,
        options.batch_size,
        given["degree"],
        lambda candidate: not neuron_limits.degree_obstacle(entry, spec, candidate),
    )
    return options.model_copy(update={"degree": degree})


def deepspeed_options(source: Source, **given: Any) -> Options:
    deepspeed.refuse_what_kernels_lack(source.model.spec)
    return _with_defaults(source, "deepspeed", deepspeed.longest(source.model.spec), given)


def default_length(limit: int | None) -> int:
    return min(limit or DEFAULT_LENGTH, DEFAULT_LENGTH)


def _with_defaults(source: Source, target: str, limit: int | None, given: dict[str, Any]) -> Options:
    dtype = source.stored_dtype() if given["dtype"] is None else parse_dtype(given["dtype"])
    chosen = {name: value for name, value in given.items() if value is not None}
    return checked(**{"target": target, "degree": 1, "max_length": default_length(limit)} | chosen | {"dtype": dtype})
