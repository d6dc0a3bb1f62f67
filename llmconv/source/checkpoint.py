"""Open a folder or a Hub id as a checkpoint, reading only its config and headers."""

import hashlib
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from llmconv.dtypes import long_name
from llmconv.errors import InputError, LlmconvError
from llmconv.report import Finding, SourceIdentity
from llmconv.source import refusals
from llmconv.source.assets import collect_assets, is_licence
from llmconv.source.card import CARD, source_licence
from llmconv.source.config import check_model_kind, config_findings, parse_config, parse_json, read_limited
from llmconv.source.files import Stamp, quote, reading, reading_unchanged
from llmconv.source.generation import GENERATION_CONFIG, Generation, read_generation
from llmconv.source.location import Location, locate
from llmconv.source.shards import inner_name, read_index, read_sharded
from llmconv.source.tensors import StoredTensor, all_finite, open_weights
from llmconv.source.tokenizer import GivenTokenizer, TokenizerFiles, source_tokenizer, tokenizer_from

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

# In the order that transformers prefers them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ARTIFACT_FILES = ("llmconv.json", "ds_inference_config.json", "non-tp.pt", "pytorch_model.bin/key_to_filename.json")
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_ADAPTER_KEY = re.compile(r"(^|\.)(lora_\w+|base_layer|modules_to_save|ia3_l)(\.|$)")
_QUANTISED_KEY = re.compile(r"\.(qweight|qzeros|g_idx|SCB|absmax|quant_state|weight_(packed|scale\w*))(\.|$)")


@dataclass(eq=False, repr=False)
class Checkpoint:
    """A source's config, the headers of its tensors, and its other files."""

    name: str  # safe in a folder's name
    folder: Path
    raw_config: dict[str, Any]
    config: "PreTrainedConfig"
    tensors: dict[str, StoredTensor]
    identity: SourceIdentity
    findings: list[Finding]
    assets: list[Path]  # each under `folder`
    tokenizer_files: TokenizerFiles
    generation: Generation
    _stamps: dict[Path, Stamp]
    listed_sha256: dict[str, str] = field(default_factory=dict)  # by name, as far as the Hub lists it
    _finite: set[str] = field(default_factory=set)

    def read(self, key: str) -> Tensor:
        """Reads a tensor, and refuses NaN and infinity. Any thread may call this."""
        stored = self.tensors[key]
        tensor = stored.read()
        if key not in self._finite:
            if not all_finite(tensor):
                raise InputError(
                    "non-finite-weights",
                    f"{quote(stored.key)} in {stored.path} holds NaN or infinite values. Training diverged, a cast "
                    "overflowed or the file is damaged. Use an earlier checkpoint, or download this one again.",
                )
            self._finite.add(key)
        return tensor

    def files(self) -> set[Path]:
        """The config, any index, the weights, the assets and the tokenizer's files. Some may lie outside `folder`."""
        return {*self._stamps, *self.assets, *self.tokenizer_files.paths.values()}

    def check_unchanged(self) -> None:
        """Raises if a config, index or weight file has changed since it was opened."""
        for path, stamp in self._stamps.items():
            with reading_unchanged(path, stamp):
                pass

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return self.tokenizer_files.tokenizer


def open_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    supported: Collection[str],
    vet: "Callable[[PreTrainedConfig], object] | None" = None,
    tokenizer: GivenTokenizer | None = None,
) -> Checkpoint:
    """Opens a model of a `supported` type. `vet` may refuse its config before any weights are fetched."""
    location = locate(model, revision)
    _refuse_other_things(location)
    config_path = location.folder / "config.json"
    stamps = {config_path: _stamp(config_path)}
    config_bytes = read_limited(config_path)
    raw = parse_json(config_bytes, config_path)
    check_model_kind(raw, config_path, supported)
    config = parse_config(raw, config_path)
    if vet is not None:
        vet(config)

    weights_name, findings = _choose_weights(location, raw)
    tokenizer_files = source_tokenizer(location, raw) if tokenizer is None else tokenizer_from(tokenizer, raw)
    extras = sorted(name for name in location.names if is_licence(name) or name == GENERATION_CONFIG)
    location.fetch([weights_name, *extras, *location.names & {CARD}])
    weights_path = location.folder / weights_name
    stamps[weights_path] = _stamp(weights_path)
    if weights_name.endswith(".index.json"):
        location.fetch(sorted(set(read_index(weights_path).values())))
        stored = read_sharded(weights_path)
    else:
        stored = open_weights(weights_path)
    tensors = _plain_tensors(stored, weights_path)
    weight_stamps = {tensor.path: tensor.stamp for tensor in tensors.values()}

    assets, skipped = collect_assets(location.folder, extras)
    assets |= tokenizer_files.paths if tokenizer is None else {}
    generation = read_generation(location.folder, assets.get(GENERATION_CONFIG), raw, config)
    licence, unreadable = source_licence(location.folder)
    findings += (
        skipped + config_findings(raw, config_path) + tokenizer_files.findings + generation.findings + unreadable
    )
    if location.unlisted:
        message = f"The Hub did not list {location.label}, so its cached files were used, at commit {location.commit}."
        findings.append(Finding(code="hub-offline", severity="info", message=message))

    identity = SourceIdentity(
        location=location.label,
        revision=location.commit,
        model_type=raw["model_type"],
        config_sha256=hashlib.sha256(config_bytes).hexdigest(),
        files={path.relative_to(location.folder).as_posix(): s.size for path, s in sorted(weight_stamps.items())},
        tokenizer=tokenizer_files.origin,
        licence=licence,
    )
    return Checkpoint(
        name=_short_name(location),
        folder=location.folder,
        listed_sha256=location.sha256,
        raw_config=raw,
        config=config,
        tensors=tensors,
        identity=identity,
        findings=findings,
        assets=[assets[name] for name in sorted(assets)],
        tokenizer_files=tokenizer_files,
        generation=generation,
        _stamps=weight_stamps | stamps,
    )


def _stamp(path: Path) -> Stamp:
    with reading(path) as file:
        return Stamp.of(file)


def _refuse_other_things(location: Location) -> None:
    names, label = location.names, location.label
    for name in _ARTIFACT_FILES:
        if name in names:
            raise refusals.converted(label, name)
    # transformers applies an adapter that lies beside full weights, so those weights alone would be another model.
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if name in names:
            raise refusals.lora(label, f"it has {name}")
    if "config.json" in names:
        return
    if "adapter_config.json" in names:
        raise refusals.lora(label, "it has adapter_config.json and no config.json")
    _refuse_gguf(location)
    advice = "Give the folder that save_pretrained() wrote, or a Hub id."
    inner = sorted(name for name in names if os.path.isfile(location.folder / name / "config.json"))
    if "snapshots" in names:
        advice = "It looks like an entry of the Hub cache. Give the model's Hub id, or a folder under snapshots."
    elif inner:
        advice = f"Give a folder that has one, such as {quote(inner[-1])} inside it."
    raise InputError("missing-config", f"{label} has no config.json. {advice}")


def _refuse_gguf(location: Location) -> None:
    for name in sorted(location.names):
        if name.lower().endswith(".gguf"):
            raise refusals.gguf(f"{quote(name)} in {location.label}")


def _choose_weights(location: Location, raw: dict[str, Any]) -> tuple[str, list[Finding]]:
    offered = [name for name in WEIGHT_FILES if name in location.names]
    if raw.get("transformers_weights") is not None:
        weights_name = inner_name(raw["transformers_weights"], location.folder / "config.json")
    elif offered:
        weights_name = offered[0]
    else:
        raise _no_weights(location)
    if passed_over := [name for name in offered if name != weights_name]:
        message = f"Read {weights_name}, as transformers does, and not {' or '.join(passed_over)}."
        return weights_name, [Finding(code="weights-chosen", severity="info", message=message)]
    return weights_name, []


def _no_weights(location: Location) -> LlmconvError:
    if location.unlisted:
        return location.unlisted
    _refuse_gguf(location)
    names = sorted(location.names)
    advice = "Download them, or save the model with save_pretrained()."
    if shards := [name for name in names if re.search(r"-\d+-of-\d+\.(safetensors|bin)$", name)]:
        advice = f"It has shards such as {quote(shards[0])}: copy their .index.json file too."
    elif "zero_to_fp32.py" in names:
        advice = "It is a DeepSpeed ZeRO checkpoint: gather its weights first, with DeepSpeed's zero_to_fp32."
    elif others := [name for name in names if name.endswith((".h5", ".msgpack", ".onnx"))]:
        advice = f"{quote(others[0])} is for another framework: get the model's PyTorch weights."
    elif others := [name for name in names if name.endswith(".safetensors")]:
        advice = f"If {quote(others[0])} holds them, name it model.safetensors."
    return InputError(
        "missing-weights",
        f"{location.label} has no weights: no model.safetensors, pytorch_model.bin or index of shards. {advice}",
    )


def _plain_tensors(stored: dict[str, StoredTensor], weights_path: Path) -> dict[str, StoredTensor]:
    """Take the training wrappers out of the keys, and refuse adapters and quantised weights."""
    if not stored or "" in stored:
        raise InputError(
            "missing-weights", f"{weights_path} holds no named tensors. Save the model with save_pretrained()."
        )
    tensors: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        if _ADAPTER_KEY.search(key):
            raise refusals.lora(tensor.path, f"it has {quote(key)}")
        if _QUANTISED_KEY.search(key):
            raise refusals.quantised(tensor.path, f"it has {quote(key)}")
        # A mask is called `bias` too and may be of any dtype, but it is never a vector.
        learned = key.endswith("weight") or (key.endswith(".bias") and len(tensor.shape) == 1)
        if learned and not (tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1):
            raise refusals.quantised(tensor.path, f"{quote(key)} is stored as {long_name(tensor.dtype)}")
        plain = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
        if plain in tensors:
            raise InputError(
                "duplicate-tensor",
                f"{weights_path} has both {quote(tensors[plain].key)} and {quote(key)}, which name the same tensor. "
                "Remove the one that is stale.",
            )
        tensors[plain] = tensor
    return tensors


def _short_name(location: Location) -> str:
    path = Path(location.label)
    name = path.name
    if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
        name = path.parent.parent.name.rpartition("--")[2]
    # At four bytes a character, this leaves room for a suffix within a file name's 255.
    return re.sub(r"[^\w.-]+", "-", name)[:48].strip(".-") or "model"
