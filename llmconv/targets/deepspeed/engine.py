"""Runs a model on DeepSpeed's kernels. One rank's layers use the kernels; the embedding and `lm_head` use PyTorch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from llmconv.emulation.attention import compute_position_ids
from llmconv.errors import InputError, MachineError, UnsupportedError
from llmconv.numerics import TORCH_DTYPES
from llmconv.options import Options
from llmconv.system import progress
from llmconv.targets.deepspeed import bounds, installation
from llmconv.targets.deepspeed.files import DeepSpeedFiles
from llmconv.targets.deepspeed.group import Group
from llmconv.targets.deepspeed.layers import build_layer, build_position_encoding, count_all_reduces


@contextmanager
def _report_out_of_memory(message: str) -> Iterator[None]:
    """Turns PyTorch's out-of-memory error into a `MachineError` with this message."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MachineError("gpu-memory", message) from error


class KernelEngine:
    """Runs one rank of a model eagerly.

    The kernels keep one KV cache for the whole process, so `start` ends the sequence of every other engine.
    """

    def __init__(self, files: DeepSpeedFiles, options: Options, group: Group) -> None:
        self.spec = spec = files.spec
        self.options, self.device, self.agree = options, group.device, group.agree
        self._dtype, self._group = TORCH_DTYPES[options.dtype], group
        if reason := bounds.unsupported_reason(spec, options):
            raise UnsupportedError("kernel-limit", reason)
        if warning := installation.version_warning():
            warnings.warn(warning, stacklevel=2)
        advice = "Convert with a larger --mp, and run on more GPUs."
        with group.together(), _report_out_of_memory(f"The model does not fit in the GPU's free memory. {advice}"):
            with progress.step("Building DeepSpeed's kernels"):
                self._load_kernels()
            self._load_weights(files)
        torch.cuda.empty_cache()  # the kernels measure the free memory once, at the process's first prompt
        self.start()

    def _load_weights(self, files: DeepSpeedFiles) -> None:
        spec, group = self.spec, self._group
        self._positions = build_position_encoding(spec, self.options, group)
        # BloomSelfAttention requires an ALiBi tensor. Its kernel treats a one-dimensional tensor as "no ALiBi".
        self._no_alibi = torch.empty(1, device=self.device) if spec.positions == "alibi" else None
        self._layers = []
        with progress.step("Loading layers", spec.layers) as advance:
            for index in range(spec.layers):
                weights = files.layer(group.rank, index)
                self._layers.append(build_layer(spec, self.options, index, weights, group, self._positions))
                advance(1)
        # Logits are accumulated in fp32. From torch 2.8 on, a GPU can do that while `lm_head` stays in 16 bits.
        matmul_outputs_f32 = self.device.type == "cuda" and "dtype" in torch.ops.aten.mm.overloads()
        f32_roles = () if matmul_outputs_f32 else ("head.weight",)
        self._non_layer = {
            role: weight.to(self.device).to(torch.float32 if role in f32_roles else self._dtype)
            for role, weight in files.non_layer().items()
        }

    def _load_kernels(self) -> None:
        try:
            from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
            from deepspeed.ops.transformer.inference.op_binding.base import BaseOp
            from deepspeed.ops.transformer.inference.op_binding.workspace import WorkspaceOp

            config = DeepSpeedInferenceConfig(dtype=self._dtype)
            kernels = BaseOp(config).inference_module
        except Exception as error:  # DeepSpeed's op builder has no dedicated exception class
            message = (
                "DeepSpeed could not build its kernels. Run `llmconv doctor` to see what is missing. DeepSpeed's "
                f"error: {str(error)[-1000:]}"
            )
            raise MachineError("kernel-build", message) from error
        if self._dtype == torch.bfloat16 and not hasattr(kernels, "qkv_gemm_bf16"):
            # DeepSpeed would fall back to PyTorch code that gives wrong results.
            raise MachineError("kernel-build", "DeepSpeed has no bf16 kernels for this GPU. Convert with --dtype f16.")
        self._workspace = WorkspaceOp(config)

    def start(self, length: int | None = None) -> None:
        """Starts a new sequence of at most `length` tokens. The next step allocates a KV cache of that length."""
        self._length = min(length or self.options.max_length, self.options.max_length)
        self._cached, self._batch_size, self._padded = 0, 0, False

    @torch.no_grad()
    def step(self, ids: Tensor, mask: Tensor, last_only: bool = False) -> Tensor:
        """Returns fp32 logits [batch, new tokens or 1, vocab]. `mask` covers the cached tokens and the new tokens."""
        batch_size, new = ids.shape
        total = self._cached + new
        if total > self._length:
            raise InputError(
                "too-long",
                f"The sequence has {total} tokens, which exceeds the limit of {self._length}. Use fewer tokens.",
            )
        if mask.shape != (batch_size, total) or (self._cached and batch_size != self._batch_size):
            raise InputError(
                "bad-input",
                "The attention mask must cover the cached tokens and the new tokens, and the batch size must not "
                "change after prefill.",
            )
        shortage = (
            f"The GPU ran out of memory on {batch_size} sequences of {total} tokens. Use a smaller batch or fewer "
            "tokens."
        )
        # After prefill, feed one token at a time: the kernels treat several tokens as a new prompt.
        pieces = ids.split(1 if self._cached else new, 1)
        gpu = self.device.index if self.device.type == "cuda" else -1  # -1 selects no GPU
        with torch.cuda.device(gpu), self._disable_autocast():
            if not self._cached:
                with self._group.together(), _report_out_of_memory(shortage):
                    self._prepare_prefill(mask, new)
            all_reduces = len(pieces) * self.spec.layers * count_all_reduces(self.spec)
            spare = self._spare[: pieces[0].numel() * self.spec.hidden]
            with self._group.together(all_reduces, spare), _report_out_of_memory(shortage):
                mask = mask.to(self.device)
                parts = [
                    self._run(part.to(self.device), mask[:, : self._cached + part.shape[1]], last_only)
                    for part in pieces
                ]
                return parts[-1] if last_only or len(parts) == 1 else torch.cat(parts, 1)

    def _disable_autocast(self) -> torch.autocast:
        """Turns off a caller's autocast. The kernels would misread the result of a matmul in any other dtype."""
        return torch.autocast(self.device.type, enabled=False)

    def _prepare_prefill(self, mask: Tensor, prompt: int) -> None:
        self._batch_size, self._padded = len(mask), not mask.all()
        size = self._batch_size * prompt * self.spec.hidden if self.options.tp_size > 1 else 0
        # If this rank fails, it joins the remaining all-reduces with this buffer. See `Group.together`.
        self._spare = torch.empty(size, dtype=self._dtype, device=self.device)
        self._allocate(self._batch_size, prompt)
        self._reset_cache()

    def _allocate(self, batch_size: int, prompt: int) -> None:
        """Allocates DeepSpeed's workspace for the activations and the KV cache. Raises if the batch is too large."""
        spec, tp_size = self.spec, self.options.tp_size
        if batch_size > (limit := bounds.max_batch_size(spec, tp_size, prompt, self._length)):
            raise InputError(
                "batch-too-large",
                f"The batch has {batch_size} sequences of {prompt} tokens, but for this model the 32-bit offsets in "
                f"DeepSpeed's kernels allow at most {limit}. Use a smaller batch or shorter prompts.",
            )
        tokens = bounds.workspace_tokens(spec, tp_size, prompt, self._length)
        needed = bounds.workspace_bytes(spec, self.options, batch_size, tokens)
        shortage = MachineError(
            "gpu-memory",
            f"{batch_size} sequences of {self._length} tokens need {needed / 2**30:.1f} GiB of GPU memory in addition "
            "to the weights, and less than that is free. Use a smaller batch or fewer tokens.",
        )
        if not self._make_room(needed):
            raise shortage
        try:
            # Passing rank 1 stops DeepSpeed from printing. Passing equal minimum and maximum token counts stops it from
            # silently shortening the cache.
            sizes = spec.attention_width, spec.heads, prompt, batch_size, spec.layers, tp_size
            external_cache, rank = spec.positions == "alibi", 1
            self._workspace.allocate_workspace(*sizes, external_cache, rank, tokens, tokens)
        except RuntimeError as error:
            raise shortage from error

    def _make_room(self, needed: int) -> bool:
        """Frees cached GPU memory if necessary, and returns whether `needed` bytes are free.

        DeepSpeed allocates its workspace directly from CUDA, where a failure would surface only in a later PyTorch
        call.
        """
        if self.device.type != "cuda" or needed <= torch.cuda.mem_get_info()[0]:
            return True
        self._workspace.release_workspace()
        torch.cuda.empty_cache()
        return needed <= torch.cuda.mem_get_info()[0]

    def _reset_cache(self) -> None:
        """Resets the kernels' KV cache and layer count.

        Otherwise the kernels treat a one-token prompt as a decode step, and advance their token count at the last layer
        of whichever model set the count.
        """
        from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention

        DeepSpeedSelfAttention.num_layers = self.spec.layers
        self._workspace.reset_cache()
        for layer in self._layers:
            layer.layer_past = None

    def _run(self, ids: Tensor, mask: Tensor, last_only: bool) -> Tensor:
        """Runs the model on the new tokens, and returns their logits, or with `last_only` the last token's."""
        new, total = ids.shape[1], mask.shape[1]
        hidden, alibi = self._embed(ids, lambda: compute_position_ids(mask)[:, -new:]), self._no_alibi
        masks = {window: self._build_mask(mask, new, window) for window in set(self.spec.windows)}
        if self._positions:
            self._positions.seek(self._cached, total)
        for layer, window in zip(self._layers, self.spec.windows, strict=True):
            hidden = layer.forward(self._add_spare_tokens(hidden), attention_mask=masks[window], alibi=alibi)
        self._cached = total
        return self._compute_logits(hidden[:, -1:] if last_only else hidden)

    def _add_spare_tokens(self, hidden: Tensor) -> Tensor:
        """Returns `hidden` in a buffer of twice the size, if the hidden size is at most `bounds.NARROW`.

        At those sizes the norm kernel reads and writes past the last token, by fewer tokens than the input has.
        """
        return hidden if self.spec.hidden > bounds.NARROW else torch.cat([hidden, hidden])[: len(hidden)]

    def _build_mask(self, mask: Tensor, new: int, window: int | None) -> Tensor | None:
        """Returns the additive attention mask, or None if no mask is needed.

        The mask is contiguous and in the layers' dtype, because the kernel checks neither strides nor dtype. The kernel
        applies the causal mask itself. Its sliding window is wrong, so this mask includes the window.
        """
        total = mask.shape[1]
        if window and window < total:
            cache_positions = torch.arange(total, device=self.device)
            hide = (mask == 0)[:, None, None] | (cache_positions[-new:, None] - cache_positions >= window)
        elif self._padded:
            hide = (mask == 0)[:, None, None]
        else:
            return None
        fill = torch.finfo(self._dtype).min
        if self.spec.positions == "alibi":
            fill /= -10000  # BloomSelfAttention multiplies by this
        return torch.zeros(hide.shape, dtype=self._dtype, device=self.device).masked_fill_(hide, fill)

    def _embed(self, ids: Tensor, compute_positions: Callable[[], Tensor]) -> Tensor:
        """Returns the first layer's input. Position ids are computed only if the model has a position embedding."""
        non_layer = self._non_layer
        hidden = F.embedding(ids, non_layer["embed.weight"])
        if self.spec.embed_multiplier != 1:
            hidden = hidden * self.spec.embed_multiplier
        if self.spec.projected_dim:
            hidden = F.linear(hidden, non_layer["project_in.weight"])
        if self.spec.positions == "learned":
            positions = compute_positions() + self.spec.position_offset
            hidden = hidden + F.embedding(positions, non_layer["positions.weight"])
        return self._norm(hidden, "embed_norm") if self.spec.embed_norm else hidden

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        if self.spec.final_norm:
            hidden = self._norm(hidden, "final_norm")
        if self.spec.projected_dim:
            hidden = F.linear(hidden, self._non_layer["project_out.weight"])
        lm_head = self._non_layer["head.weight"]
        if lm_head.dtype == torch.float32:
            logits = F.linear(hidden.float(), lm_head)
        else:
            logits = torch.mm(hidden.flatten(0, 1), lm_head.T, out_dtype=torch.float32).unflatten(0, hidden.shape[:2])
        if "head.bias" in self._non_layer:
            logits += self._non_layer["head.bias"]
        return logits if self.spec.logit_multiplier == 1 else logits.mul_(self.spec.logit_multiplier)

    def _norm(self, hidden: Tensor, part: str) -> Tensor:
        shape, weight = hidden.shape[-1:], self._non_layer.get(f"{part}.weight")
        if self.spec.norm == "rms":
            return (
                F.rms_norm(hidden.float(), shape, weight=None, eps=self.spec.eps).to(self._dtype)
                * self._non_layer[f"{part}.weight"]
            )
        return F.layer_norm(hidden, shape, weight, self._non_layer.get(f"{part}.bias"), self.spec.eps)
