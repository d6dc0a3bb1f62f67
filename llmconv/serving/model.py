"""Gives a loaded artifact the `forward` and `generate` methods of a transformers model.

transformers resolves the generation settings, the logits processors and the stopping criteria. llmconv supplies only
the decoding loop, because the engine manages the KV cache and all ranks must take the same steps.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel

from llmconv.errors import ArtifactError, InputError, UnsupportedError
from llmconv.numerics import TORCH_DTYPES
from llmconv.options import Options
from llmconv.serving.backend import Backend
from llmconv.serving.steps import open_steps
from llmconv.system import progress
from llmconv.transformers_compat import (
    CustomDecodingLoop,
    get_pad_token_tensor,
    is_greedy_or_sampling,
    make_forward_output,
    make_generate_output,
    mark_from_model_config,
    require_model_names,
    resolve_generation_config,
)

UNSUPPORTED_ARGUMENTS = (
    "past_key_values",
    "cache",
    "inputs_embeds",
    "position_ids",
    "assistant_model",
    "custom_generate",
    "output_attentions",
    "output_hidden_states",
    "token_healing",
)

_cache_lock = threading.RLock()  # DeepSpeed keeps one cache for the whole process
_running = threading.Event()  # set while the cache is in use, to detect a nested call from the thread that has the lock


class LoadedModel(CustomDecodingLoop, PreTrainedModel, GenerationMixin):
    """What `llmconv.load` returns. Use `forward`, `generate`, `generation_config`, `device` and `dtype`."""

    def __init__(self, backend: Backend, options: Options, generation_config: Any) -> None:
        require_model_names()
        spec = backend.spec
        # the artifact's config is not used, because it could name attention code to download
        config = PreTrainedConfig()
        config.update({"vocab_size": spec.vocab, "max_position_embeddings": options.max_length})
        super().__init__(config)
        self._backend, self._options, self.generation_config = backend, options, generation_config
        self.eval()

    @property
    def device(self) -> torch.device:
        return self._backend.device

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self._options.dtype]

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Any:
        """Returns an output whose `.logits` are the fp32 logits of every position.

        Logits at padding are meaningless.
        """
        mask = self._validate_input(input_ids, attention_mask)
        with self._reserve_cache(input_ids.shape[1]):
            return make_forward_output(self._backend.step(input_ids.long(), mask).to(input_ids.device))

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *rest: Any, **settings: Any) -> Any:
        """Generates tokens as transformers' `generate` does. Supports only greedy decoding and sampling."""
        settings.pop("cache_implementation", None)
        config = resolve_generation_config(self, generation_config, settings)
        for name in UNSUPPORTED_ARGUMENTS:
            value = settings.get(name, getattr(config, name, None))
            if value is not None and value is not False:
                raise UnsupportedError(
                    "unsupported-generation", f"llmconv's generate() does not support `{name}`. Remove that argument."
                )
        mode = config.get_generation_mode()
        uses_guidance = config.guidance_scale not in (None, 1)
        if not is_greedy_or_sampling(mode) or uses_guidance:
            method = "guidance" if uses_guidance else mode.value.replace("_", " ")
            raise UnsupportedError(
                "unsupported-generation",
                f"llmconv's generate() does not support {method}, because the runtime's KV cache cannot be reordered, "
                "rewound or duplicated. Use greedy decoding or sampling, with num_beams=1.",
            )
        if (ids := settings.get("input_ids", inputs)) is not None:
            self._validate_input(ids, settings.get("attention_mask"))
            # A length from generation_config.json is clamped to the artifact's limit. A length that the caller passes
            # must fit.
            asked = (generation_config.to_dict() if generation_config else {}) | settings
            new = asked.get("max_new_tokens")
            length = asked.get("max_length") if new is None else ids.shape[1] + new
            if length is not None and length <= ids.shape[1]:
                raise InputError(
                    "bad-input",
                    f"The prompt has {ids.shape[1]} tokens and the requested total is {length}, so no token can be "
                    "generated. Set max_new_tokens above 0.",
                )
            self._check_length(length or ids.shape[1] + 1)
        return super().generate(inputs, generation_config, *rest, **settings)

    def run_decoding_loop(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        attention_mask: Tensor | None = None,
        **_: Any,
    ) -> Any:
        """Generates the tokens, once `generate` has prepared these arguments. Call `generate` instead."""
        config, backend = generation_config, self._backend
        batch_size, prompt_length = input_ids.shape
        length = min(config.max_length, self._options.max_length)
        mask = self._validate_input(input_ids, attention_mask).to(self.device)
        mask = torch.cat([mask, mask.new_ones(batch_size, length - prompt_length)], 1)
        stops_at_eos = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        pad = get_pad_token_tensor(config) if stops_at_eos else None
        scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        finished = torch.zeros(batch_size, dtype=torch.bool, device=input_ids.device)
        input_ids = input_ids.long()
        # Ranks must all take the same steps, so they never run ahead.
        runs_ahead = input_ids.is_cuda and input_ids.device == self.device and self._options.tp_size == 1
        with (
            self._reserve_cache(length),
            progress.step("Generating", length - prompt_length) as advance,
            open_steps(self._stream if runs_ahead else None) as start_step,
        ):

            def step(new_ids: Tensor, total: int) -> Tensor:
                return backend.step(new_ids, mask[:, :total], last_only=True)[:, -1].to(input_ids.device)

            get_logits = start_step(partial(step, input_ids, prompt_length))
            for total in range(prompt_length + 1, length + 1):
                raw = get_logits()
                if logits is not None:
                    logits += (raw.clone(),)
                processed = logits_processor(input_ids, raw)
                if scores is not None:
                    scores += (processed,)
                chosen = processed.softmax(-1).multinomial(1)[:, 0] if config.do_sample else processed.argmax(-1)
                chosen = backend.agree(chosen)
                # A finished sequence is fed its chosen token, because the pad token may be outside the vocabulary.
                next_step = partial(step, chosen[:, None], total)
                is_first = total == prompt_length + 1  # its next step may capture a graph, so stream the token first
                if total < length and not is_first:
                    get_logits = start_step(next_step)
                tokens = chosen if pad is None else torch.where(finished, pad, chosen)
                input_ids = torch.cat([input_ids, tokens[:, None]], 1)
                if streamer is not None:
                    streamer.put(tokens.cpu())
                finished = backend.agree(finished | stopping_criteria(input_ids, scores))
                advance(1)
                if total == length or finished.all():
                    break
                if is_first:
                    get_logits = start_step(next_step)
        if streamer is not None:
            streamer.end()
        if config.return_dict_in_generate:
            return make_generate_output(input_ids, scores, logits)
        return input_ids

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """The stream of all steps. It is kept because PyTorch reuses freed memory only within a stream."""
        return torch.cuda.Stream(self.device)

    @contextmanager
    def _reserve_cache(self, length: int) -> Iterator[None]:
        """Reserves the process's KV cache for one batch of up to `length` tokens. Raises on a nested call."""
        with _cache_lock, torch.no_grad():
            if _running.is_set():
                raise UnsupportedError(
                    "nested-call",
                    "A loaded model was called from inside generate(), which would overwrite the KV cache in use. "
                    "Call the model after generate() returns, or in another process.",
                )
            _running.set()
            try:
                self._backend.start(length)
                yield
            finally:
                _running.clear()

    def _validate_input(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """Validates the input, which the kernels do not do, and returns the attention mask as int64."""
        if not isinstance(ids, Tensor) or ids.dim() != 2 or not ids.numel() or ids.dtype not in (torch.long, torch.int):
            raise InputError("bad-input", "input_ids must be a non-empty integer tensor of shape [batch, tokens].")
        self._check_length(ids.shape[1])
        vocab = self._backend.spec.vocab
        outside = ids[(ids < 0) | (ids >= vocab)]
        if len(outside) > 0:
            message = (
                f"Token id {int(outside[0])} is outside the vocabulary of {vocab} tokens. Use the model's tokenizer."
            )
            raise InputError("bad-input", message)
        if mask is None:
            return torch.ones_like(ids, dtype=torch.long)
        if not isinstance(mask, Tensor) or mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
            raise InputError(
                "bad-input", "attention_mask must be a tensor of zeros and ones with the same shape as input_ids."
            )
        mask = mask.long()
        padding_follows_token = (mask.diff() < 0).any()
        if not mask[:, -1].all() or padding_follows_token:
            raise InputError(
                "bad-input",
                "llmconv supports only padding on the left, followed by at least one token. Set the tokenizer's "
                "padding_side to 'left', and pass its attention_mask.",
            )
        return mask

    def _check_length(self, length: int) -> None:
        if length > self._options.max_length:
            flag = self._options.flag("max_length")
            raise InputError(
                "too-long",
                f"The request has {length} tokens, including the prompt and its padding, which exceeds this "
                f"artifact's limit of {self._options.max_length}. Use fewer tokens, or convert again with a larger "
                f"{flag} if the model supports it.",
            )


def read_generation_config(folder: Path) -> Any:
    """Returns the artifact's generation defaults, from generation_config.json or else from config.json."""
    name = "generation_config.json" if (folder / "generation_config.json").exists() else "config.json"
    try:
        return GenerationConfig.from_pretrained(folder, name, **mark_from_model_config(name == "config.json"))
    except (OSError, TypeError, ValueError) as error:
        raise ArtifactError(
            "bad-generation-config",
            f"The generation settings in {folder / name} cannot be used. Fix the file or convert the model again. The "
            f"error was: {error}",
        ) from error
