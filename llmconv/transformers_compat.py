"""Every private or undocumented name of transformers that llmconv uses, and the tested versions.

A missing name is a problem of the environment, and says nothing about a model. Much of llmconv turns any exception
from transformers into a refusal, so the names are checked ahead of that code: see `require_config_names` and
`require_model_names`. Importing this module imports neither torch nor transformers.
"""

import copy
import importlib
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from llmconv.errors import MachineError
from llmconv.messages import describe_cause

# The oldest and the newest release, as (major, minor).
TESTED_VERSIONS = {"transformers": ((5, 17), (5, 27))}


class IncompatibleLibraryError(MachineError):
    """A private name is missing. Code that catches errors in order to continue must re-raise this error."""


@dataclass(frozen=True)
class PrivateName:
    """A module, and a dotted path in it. A class followed by `()` stands for an instance with default arguments."""

    module: str
    path: str

    def __str__(self) -> str:
        return f"{self.module}.{self.path.replace('()', '')}"

    def resolve(self) -> Any:
        """Returns the named object. Raises `IncompatibleLibraryError` if it is missing."""
        with self._reporting_absence():
            found = importlib.import_module(self.module)
            for part in self.path.split("."):
                found = getattr(found, part.removesuffix("()"))
                if part.endswith("()"):
                    found = found()
            return found

    def read_from(self, owner: Any) -> Any:
        """Returns this attribute of `owner`. Raises `IncompatibleLibraryError` if it is missing."""
        with self._reporting_absence():
            return getattr(owner, self.attribute)

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    @contextmanager
    def _reporting_absence(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise IncompatibleLibraryError("transformers-incompatible", self._describe_absence(error)) from error

    def _describe_absence(self, error: Exception) -> str:
        library = self.module.partition(".")[0]
        installed = importlib.import_module(library).__version__
        oldest, newest = TESTED_VERSIONS[library]
        if oldest <= tuple(map(int, re.findall(r"\d+", installed)[:2])) <= newest:
            # The installation is damaged or patched, and pip would consider a version range already satisfied.
            flags = "--force-reinstall --no-deps "
            versions = "==" + ".".join(re.findall(r"\d+", installed)[:2]) + ".*"
        else:
            flags, versions = "", f">={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
        return (
            f"llmconv needs {self}, which the installed {library} {installed} does not provide "
            f"({describe_cause(error)}). "
            f"The tested versions are {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}. "
            f'Run: pip install {flags}"{library}{versions}"'
        )


# The names that reading a config needs. Looking them up imports no model code.
CONFIG_NAMES = (
    _CONFIG_CLASSES := PrivateName("transformers.models.auto.configuration_auto", "CONFIG_MAPPING"),
    _CONFIG_CLASS_NAMES := PrivateName("transformers.models.auto.configuration_auto", "CONFIG_MAPPING_NAMES"),
    _DECLARED_FIELDS := PrivateName("transformers", "PreTrainedConfig.__dataclass_fields__"),
    _SUB_CONFIGS := PrivateName("transformers", "PreTrainedConfig.sub_configs"),
    _DECODE_FLOATS := PrivateName("transformers", "PreTrainedConfig._decode_special_floats"),
    _GENERATION_DEFAULTS := PrivateName("transformers", "GenerationConfig._get_default_generation_params"),
    _FROM_MODEL_CONFIG := PrivateName("transformers", "GenerationConfig()._from_model_config"),
    _ROPE_FUNCTIONS := PrivateName("transformers.modeling_rope_utils", "ROPE_INIT_FUNCTIONS"),
)

# The names that reading a tokenizer needs.
TOKENIZER_NAMES = (
    _TOKENIZER_CLASS_NAMES := PrivateName("transformers.models.auto.tokenization_auto", "TOKENIZER_MAPPING_NAMES"),
    _TOKENIZER_CLASS := PrivateName("transformers.models.auto.tokenization_auto", "tokenizer_class_from_name"),
    _SPECIAL_TOKEN_ROLES := PrivateName("transformers", "PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES"),
)

# The names that building, loading or running a model needs. Looking them up takes seconds the first time.
MODEL_NAMES = (
    _CAUSAL_LMS := PrivateName("transformers.models.auto.modeling_auto", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    _IMAGE_TEXT_MODELS := PrivateName(
        "transformers.models.auto.modeling_auto", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    ),
    _MULTIMODAL_LMS := PrivateName("transformers.models.auto.modeling_auto", "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES"),
    _IMAGE_CLASSIFIERS := PrivateName(
        "transformers.models.auto.modeling_auto", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    ),
    _MASKED_LMS := PrivateName("transformers.models.auto.modeling_auto", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    _SEQ2SEQ_LMS := PrivateName(
        "transformers.models.auto.modeling_auto", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    ),
    _CONVERSION_MAPPING := PrivateName("transformers.conversion_mapping", "get_model_conversion_mapping"),
    _RENAMING := PrivateName("transformers.core_model_loading", "WeightRenaming"),
    _CONVERTER := PrivateName("transformers.core_model_loading", "WeightConverter"),
    _SOURCE_PATTERNS := PrivateName("transformers.core_model_loading", "WeightConverter.source_patterns"),
    _TARGET_PATTERNS := PrivateName("transformers.core_model_loading", "WeightConverter.target_patterns"),
    _ADD_TENSOR := PrivateName("transformers.core_model_loading", "WeightConverter.add_tensor"),
    _CONVERT := PrivateName("transformers.core_model_loading", "WeightConverter.convert"),
    _RENAME_KEY := PrivateName("transformers.core_model_loading", "rename_source_key"),
    _NATURAL_ORDER := PrivateName("transformers.core_model_loading", "dot_natural_key"),
    _REVERT_CONVERSION := PrivateName("transformers.core_model_loading", "revert_weight_conversion"),
    _DTYPE_PLAN := PrivateName("transformers", "PreTrainedModel._get_dtype_plan"),
    _MAY_BE_MISSING := PrivateName("transformers", "PreTrainedModel._keys_to_ignore_on_load_missing"),
    _MAY_BE_UNEXPECTED := PrivateName("transformers", "PreTrainedModel._keys_to_ignore_on_load_unexpected"),
    _TIED_WEIGHTS := PrivateName("transformers", "PreTrainedModel.get_expanded_tied_weights_keys"),
    _SUPPORTS_SDPA := PrivateName("transformers", "PreTrainedModel._supports_sdpa"),
    _CACHE_NAMES := PrivateName("transformers.generation.utils", "ALL_CACHE_NAMES"),
    _CONV1D := PrivateName("transformers.pytorch_utils", "Conv1D"),
    _EXACT_GELU := PrivateName("transformers.activations", "GELUActivation"),
    _TANH_GELU := PrivateName("transformers.activations", "GELUTanh"),
    _NEW_GELU := PrivateName("transformers.activations", "NewGELUActivation"),
    _FAST_GELU := PrivateName("transformers.activations", "FastGELUActivation"),
    _ACCURATE_GELU := PrivateName("transformers.activations", "AccurateGELUActivation"),
    _SET_TQDM_HOOK := PrivateName("transformers.utils.logging", "set_tqdm_hook"),
    _FORWARD_OUTPUT := PrivateName("transformers.modeling_outputs", "CausalLMOutput"),
    _GENERATE_OUTPUT := PrivateName("transformers.generation", "GenerateDecoderOnlyOutput"),
    _GREEDY_MODE := PrivateName("transformers.generation", "GenerationMode.GREEDY_SEARCH"),
    _SAMPLE_MODE := PrivateName("transformers.generation", "GenerationMode.SAMPLE"),
    _PREPARE_GENERATION := PrivateName("transformers", "GenerationMixin._prepare_generation_config"),
    # `CustomDecodingLoop` overrides these two. If transformers renamed them, it would silently skip the overrides.
    PrivateName("transformers", "GenerationMixin._prepare_cache_for_generation"),
    PrivateName("transformers", "GenerationMixin._sample"),
)

# These are checked separately: the first belongs to one family, and the second is set at run time.
_OPT_SKIPS_FINAL_NORM = PrivateName("transformers", "OPTConfig._remove_final_layer_norm")
_PAD_TOKEN = PrivateName("transformers", "GenerationConfig._pad_token_tensor")


def require_config_names() -> None:
    """Raises `IncompatibleLibraryError` if a name in `CONFIG_NAMES` is missing."""
    for name in CONFIG_NAMES:
        name.resolve()


def require_tokenizer_names() -> None:
    """Raises `IncompatibleLibraryError` if a name in `TOKENIZER_NAMES` is missing."""
    for name in TOKENIZER_NAMES:
        name.resolve()


def require_model_names() -> None:
    """Raises `IncompatibleLibraryError` if a name in `MODEL_NAMES` is missing. Imports model code."""
    for name in MODEL_NAMES:
        name.resolve()


# Logging


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppresses transformers' logs and warnings. They quote untrusted files unescaped, and are about serving."""
    from transformers.utils import logging as transformers_logging

    before = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers_logging.set_verbosity(before)


@contextmanager
def hide_loading_notices() -> Iterator[None]:
    """Hides transformers' progress bar."""
    set_tqdm_hook = _SET_TQDM_HOOK.resolve()
    previous_hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **(kwargs | {"disable": True})))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


# Model types and configs


def is_known_model_type(model_type: str) -> bool:
    """Returns whether transformers ships a config class for the model type."""
    return model_type in _CONFIG_CLASS_NAMES.resolve()


def find_config_class(model_type: str) -> Any:
    """Returns the config class that transformers ships or has registered for the model type, or None."""
    classes = _CONFIG_CLASSES.resolve()
    return classes[model_type] if model_type in classes else None  # noqa: SIM401 (`get` skips its lazy loading)


def get_causal_lm_class_names() -> Mapping[str, str]:
    """Returns the name of the class that `AutoModelForCausalLM` loads for each model type."""
    return _CAUSAL_LMS.resolve()


def get_multimodal_class_names() -> Mapping[str, str]:
    """Returns the name of the class for each model type that generates text from text and images or audio."""
    return {**_MULTIMODAL_LMS.resolve(), **_IMAGE_TEXT_MODELS.resolve()}


def is_multimodal_type(model_type: str) -> bool:
    """Returns whether the model type generates text from text and images or audio."""
    return model_type in _IMAGE_TEXT_MODELS.resolve() or model_type in _MULTIMODAL_LMS.resolve()


def find_auto_class_name(model_type: str) -> str:
    """Returns the name of the auto class that loads all of a model of this type."""
    if model_type in _IMAGE_TEXT_MODELS.resolve():
        return "AutoModelForImageTextToText"
    return "AutoModelForMultimodalLM" if is_multimodal_type(model_type) else "AutoModelForCausalLM"


def is_image_classifier_type(model_type: str) -> bool:
    """Returns whether `AutoModelForImageClassification` loads the model type."""
    return model_type in _IMAGE_CLASSIFIERS.resolve()


def get_masked_lm_types() -> Collection[str]:
    """Returns the model types that `AutoModelForMaskedLM` loads."""
    return _MASKED_LMS.resolve().keys()


def get_seq2seq_lm_types() -> Collection[str]:
    """Returns the model types that `AutoModelForSeq2SeqLM` loads."""
    return _SEQ2SEQ_LMS.resolve().keys()


def get_declared_fields(config: Any) -> Collection[str]:
    """Returns the names that a config class declares, with its class variables. Takes the class or an instance."""
    return _DECLARED_FIELDS.read_from(config).keys()


def get_sub_config_names(config: Any) -> Collection[str]:
    """Returns the names of the fields that contain nested configs."""
    return _SUB_CONFIGS.read_from(config).keys()


def decode_special_floats(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a deep copy of config.json's entries, with transformers' encodings of NaN and infinity as floats."""
    return _DECODE_FLOATS.resolve()(settings)


def opt_skips_final_norm(config: Any) -> bool:
    """Returns whether an OPT config omits the final norm, as old fine-tunes do."""
    _OPT_SKIPS_FINAL_NORM.resolve()  # config.json sets the attribute even if the class no longer declares it
    return _OPT_SKIPS_FINAL_NORM.read_from(config)


def compute_rope_frequencies(rope_type: str, config: Any, **arguments: Any) -> tuple[Any, float]:
    """Returns the inverse frequencies and the attention factor of a scaled RoPE."""
    return _ROPE_FUNCTIONS.resolve()[rope_type](config, **arguments)


# Tokenizers


def get_default_tokenizer_class_name(model_type: str) -> str | None:
    """Returns the name of the tokenizer class that `AutoTokenizer` maps the model type to, or None."""
    return _TOKENIZER_CLASS_NAMES.resolve().get(model_type)


def find_tokenizer_class(class_name: str) -> Any:
    """Returns the tokenizer class of that name, or None."""
    return _TOKENIZER_CLASS.resolve()(class_name)


def get_special_token_roles(tokenizer: Any) -> list[str]:
    """Returns the standard names of special tokens, such as `bos_token`."""
    return _SPECIAL_TOKEN_ROLES.read_from(type(tokenizer))


# Weights and modules


class WeightConversions:
    """The rules by which `from_pretrained` renames, joins and splits a checkpoint's tensors for one model."""

    def __init__(self, model: Any, state_dict: Mapping[str, Any]) -> None:
        self._model, self._state_dict = copy.copy(model), state_dict
        # A converter may look up a parameter's shape, while the reference hides that parameter behind a lazy one.
        self._model.get_parameter = state_dict.__getitem__
        transforms = _CONVERSION_MAPPING.resolve()(model)
        self._rename_key = _RENAME_KEY.resolve()
        self._renamings = [each for each in transforms if isinstance(each, _RENAMING.resolve())]
        self._converters = [each for each in transforms if isinstance(each, _CONVERTER.resolve())]
        self._by_pattern = {pattern: each for each in self._converters for pattern in _SOURCE_PATTERNS.read_from(each)}
        self._idle_converters: dict[str, Any] = {}  # copies that have no tensors, by source pattern

    def find_destination(self, key: str) -> tuple[str, str | None]:
        """Returns the name that a key is loaded into, and the source pattern of its converter if it has one."""
        prefix = self._model.base_model_prefix
        name, pattern = self._rename_key(key, self._renamings, self._converters, prefix, self._state_dict)
        if name in self._state_dict:
            return name, pattern
        # A state dict that was saved by hand already uses the in-memory names.
        return self._rename_key(key, [], [], prefix, self._state_dict)

    def get_target_patterns(self, pattern: str) -> list[str]:
        """Returns the patterns of the names that the converter with this source pattern produces."""
        return _TARGET_PATTERNS.read_from(self._by_pattern[pattern])

    def convert_tensors(
        self, name: str, first_name: str, stored: list[tuple[str, Any]], read: Callable[[str], Any]
    ) -> Any:
        """Returns the parameter `name`, made from the `stored` pairs of key and source pattern.

        `first_name` is the destination of those keys. It differs from `name` if the converter splits a tensor.
        """
        first_pattern = stored[0][1]
        converter = self._idle_converters.pop(first_pattern, None) or copy.deepcopy(self._by_pattern[first_pattern])
        add_tensor = _ADD_TENSOR.read_from(converter)
        for key, pattern in stored:
            add_tensor(name, key, pattern, partial(read, key))
        value = _CONVERT.read_from(converter)(first_name, model=self._model, config=self._model.config)[name]
        self._idle_converters[first_pattern] = converter  # converting has used up its tensors, and copying is slow
        return value[0] if isinstance(value, list) else value


def sort_keys_for_loading(keys: Iterable[str]) -> list[str]:
    """Returns the keys in the order that `from_pretrained` reads them, with expert 2 before expert 10."""
    return sorted(keys, key=_NATURAL_ORDER.resolve())


def convert_to_saved_tensors(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Returns what `save_pretrained` writes for tensors that are given by in-memory name."""
    return _REVERT_CONVERSION.resolve()(model, tensors)


def get_fp32_patterns(model: Any, dtype: Any) -> list[str]:
    """Returns regular expressions for the tensors that `from_pretrained` keeps in fp32 when it loads in `dtype`."""
    return [pattern.replace("*", ".*") for pattern in _DTYPE_PLAN.read_from(model)(dtype)]


def get_tied_weights(model: Any) -> dict[str, str]:
    """Returns the name of each tied tensor, with the name of the tensor that it is tied to."""
    return _TIED_WEIGHTS.read_from(model)(all_submodels=True)


def ignores_missing_key(model: Any, key: str) -> bool:
    """Returns whether `from_pretrained` accepts a checkpoint that lacks this key."""
    return any(re.search(pattern, key) for pattern in _MAY_BE_MISSING.read_from(model) or ())


def ignores_unexpected_key(model: Any, key: str) -> bool:
    """Returns whether `from_pretrained` skips this key without a warning."""
    return any(re.search(pattern, key) for pattern in _MAY_BE_UNEXPECTED.read_from(model) or ())


def is_conv1d(module: Any) -> bool:
    """Returns whether a module is GPT-2's linear layer, which stores its weight transposed."""
    return isinstance(module, _CONV1D.resolve())


def indexes_experts(module: Any) -> bool:
    """Returns whether a module is one of transformers' standard expert stacks, which read one expert at a time."""
    return hasattr(module, "is_transposed")


def has_transposed_experts(module: Any) -> bool:
    """Returns whether a module declares that its stacks are [experts, in, out]. PEFT reads the same attribute."""
    return getattr(module, "is_transposed", False)


def is_exact_gelu(module: Any) -> bool:
    """Returns whether a module is transformers' GELU without the tanh approximation."""
    return isinstance(module, _EXACT_GELU.resolve())


def is_tanh_gelu(module: Any) -> bool:
    """Returns whether a module is one of transformers' spellings of the tanh approximation of GELU."""
    return any(isinstance(module, name.resolve()) for name in (_TANH_GELU, _NEW_GELU, _FAST_GELU, _ACCURATE_GELU))


# Generation


def uses_sdpa_by_default(model: Any) -> bool:
    """Returns whether `from_pretrained` gives this family fused attention, which computes its scores in fp32."""
    return _SUPPORTS_SDPA.read_from(model)


def get_cache_argument(outputs: Any) -> dict[str, Any]:
    """Returns the keyword argument that passes the cache in a forward pass's `outputs` to the next pass, if any."""
    return {name: outputs[name] for name in _CACHE_NAMES.resolve() if name in outputs}


def copy_if_cache(value: Any) -> Any:
    """Returns a copy of a `Cache`, or any other value as it is. Keys and values are shared: an update replaces them."""
    from transformers import Cache

    if not isinstance(value, Cache):
        return value
    shared = [getattr(layer, name, None) for layer in getattr(value, "layers", ()) for name in ("keys", "values")]
    return copy.deepcopy(value, {id(tensor): tensor for tensor in shared if tensor is not None})


def get_generation_defaults() -> dict[str, Any]:
    """Returns the values that `generate` uses for settings that a generation config leaves unset."""
    return _GENERATION_DEFAULTS.resolve()()


def mark_from_model_config(marked: bool = True) -> dict[str, bool]:
    """Returns the entry which tells `GenerationConfig` that its settings come from config.json."""
    _FROM_MODEL_CONFIG.resolve()  # raises an error if transformers no longer has the attribute
    return {_FROM_MODEL_CONFIG.attribute: marked}


def resolve_generation_config(model: Any, generation_config: Any, settings: Mapping[str, Any]) -> Any:
    """Returns the config that `model.generate` would use for these arguments."""
    return _PREPARE_GENERATION.read_from(model)(generation_config, **settings)[0]


def is_greedy_or_sampling(mode: Any) -> bool:
    """Returns whether a generation mode is greedy decoding or plain sampling."""
    return mode in (_GREEDY_MODE.resolve(), _SAMPLE_MODE.resolve())


def get_pad_token_tensor(generation_config: Any) -> Any:
    """Returns the pad token that `generate` chose for the config that it gives to the decoding loop, or None."""
    return _PAD_TOKEN.read_from(generation_config)


def make_forward_output(logits: Any) -> Any:
    """Returns the output object of a causal language model's `forward`."""
    return _FORWARD_OUTPUT.resolve()(logits=logits)


def make_generate_output(sequences: Any, scores: Any, logits: Any) -> Any:
    """Returns the output object of `generate` with `return_dict_in_generate`."""
    return _GENERATE_OUTPUT.resolve()(sequences=sequences, scores=scores, logits=logits)


class CustomDecodingLoop:
    """Makes `generate` call `run_decoding_loop`, and allocate no KV cache. List it before `GenerationMixin`."""

    run_decoding_loop: Callable[..., Any]

    def _prepare_cache_for_generation(self, *_: Any, **__: Any) -> None:
        """Does nothing: `run_decoding_loop` manages the KV cache, whichever cache the settings name."""

    def _sample(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run_decoding_loop(*arguments, **keywords)
