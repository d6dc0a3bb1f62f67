"""transformers' own model of the source, run one layer at a time. It shares no mapping code with the converter.

Every call goes through the model's own forward, so masks, rotary tables and ALiBi are transformers' too. Only the
layer of interest holds weights; the others are stubs. Rows run alone in effect: their padding is moved to the right,
where causal attention cannot see it.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache

from llmconv.reference.modes import HalfMode, ScoreJitter
from llmconv.reference.outputs import LayerOutputs
from llmconv.reference.rounding import EXACT, UNROUNDED, Casts, Rounding, Substitution, through
from llmconv.source.checkpoint import Checkpoint

CHUNK = 512  # tokens in a call; longer rows go through the KV cache, so memory stays linear in their length
HEAD_BLOCK = 2**23  # elements of the head that are held in f32 at a time


class _Reached(Exception):
    """Ends a forward once the part of interest has run."""


class Reference:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        with init_empty_weights(include_buffers=False):  # buffers such as inv_freq are computed, not loaded
            self.model = AutoModelForCausalLM.from_config(
                copy.deepcopy(checkpoint.config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            ).eval()
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.layers = next(module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        self._names = {module: name for name, module in self.model.named_modules()}
        self._embedding, self._head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        inside = {*self.layers.modules(), self._embedding, self._head}
        self._small = [module for module in self.model.modules() if module not in inside]
        self._arguments = inspect.signature(self.model.base_model.forward).parameters
        self._returns_tuples = False
        self._fill(self._small)

    @contextmanager
    def embedding(self, rounding: Rounding = UNROUNDED) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
        """Yields the function from ids and positions, of any one shape, to the first layer's input."""
        table = self._stored(f"{self._names[self._embedding]}.weight").to(self.device)

        def embed(ids: Tensor, positions: Tensor) -> Tensor:
            found = []
            rows = through(table[ids.reshape(-1, 1)], rounding.embedding)

            def record(hidden: Tensor, *args: Any, **kwargs: Any) -> None:
                found.append(hidden)
                raise _Reached

            with _replaced(self.layers[0], "forward", record), suppress(_Reached):
                self._forward(self.model.base_model, rows.float(), positions.reshape(-1, 1))
            return found[0].view(*ids.shape, -1)

        self._fill(self._small, rounding)
        yield embed

    @contextmanager
    def loaded(self, index: int) -> Iterator[None]:
        modules = list(self.layers[index].modules())
        self._fill(modules)
        try:
            yield
        finally:
            for module, name, weight in _parameters(modules):
                setattr(module, name, nn.Parameter(weight.to("meta"), requires_grad=False))

    def round_layer(self, index: int, rounding: Rounding) -> bool:
        """Round the loaded layer's weights. Returns whether any value changed."""
        changed = False
        for module, name, weight in _parameters(list(self.layers[index].modules())):
            casts = _casts(module, rounding)
            stored = self.checkpoint.tensors.get(self._key(f"{self._names[module]}.{name}"))
            if set(casts) - {torch.float32, stored and stored.dtype}:
                rounded = through(weight, casts).float()
                changed = changed or not torch.equal(rounded, weight)
                weight.data = rounded
        return changed

    def layer(
        self,
        index: int,
        hidden: Tensor,
        mask: Tensor,
        substitution: Substitution = EXACT,
        mode: HalfMode | ScoreJitter | None = None,
        attention: Tensor | None = None,
    ) -> LayerOutputs:
        """Run a loaded layer. Where `attention` is given, the rest of the layer goes on from it."""
        layer, pads = self.layers[index], (~mask).sum(1).tolist()
        hidden = _rolled(hidden, pads, -1).to(mode.dtype if mode else torch.float32)
        given = None if attention is None else iter(_rolled(attention, pads, -1).split(CHUNK, 1))
        attend = next(child for child in layer.children() if type(child).__name__.endswith("Attention"))
        projection = [module for module in attend.modules() if hasattr(module, "weight")][-1]
        found: list[list[Tensor]] = [[], [], []]
        chunks, forward = hidden.split(CHUNK, 1), layer.forward

        def observe(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
            found[0].append(inputs[0])
            found[1].append(output)
            return None if given is None else next(given)

        def run(_: Tensor, *args: Any, **kwargs: Any) -> None:
            output = forward(chunks[len(found[2])], *args, **kwargs)
            self._returns_tuples = isinstance(output, tuple)
            found[2].append(output[0] if self._returns_tuples else output)
            raise _Reached

        cache = DynamicCache() if len(chunks) > 1 else None
        with ExitStack() as stack:
            stack.enter_context(projection.register_forward_hook(observe))
            stack.enter_context(self._stubbed(self.layers[:index], hidden))
            stack.enter_context(_replaced(layer, "forward", run))
            stack.enter_context(_substituted(list(layer.modules()), substitution))
            for number, chunk in enumerate(chunks):
                rows, tokens = chunk.shape[:2]
                positions = torch.arange(tokens, device=self.device).expand(rows, -1) + number * CHUNK
                with mode or nullcontext(), suppress(_Reached):
                    self._forward(self.model.base_model, self._blank(chunk), positions, cache)
                if cache is not None and index:  # the model asks the first layer's cache how far it has come
                    cache.update(chunk[:, None, :, :1], chunk[:, None, :, :1], 0)
        return LayerOutputs(*(_rolled(torch.cat(parts, 1).float(), pads, 1) for parts in found))

    @contextmanager
    def head(self) -> Iterator[Callable[..., Tensor]]:
        """Yields the function from the last layer's output [tokens, hidden] to logits. A layer must have run."""
        name = self._names[self._head]
        weight = self._stored(f"{name}.weight").to(self.device)
        bias = weight.new_zeros(()) if self._head.bias is None else self._stored(f"{name}.bias").to(self.device)

        def logits(hidden: Tensor, rounding: Rounding = UNROUNDED, substitution: Substitution = EXACT) -> Tensor:
            def held(values: Tensor) -> Tensor:
                return through(values, rounding.head).float()

            def project(values: Tensor) -> Tensor:
                blocks = weight.split(max(1, HEAD_BLOCK // weight.shape[1]))
                return torch.cat([F.linear(values, held(block)) for block in blocks], -1) + held(bias)

            self._fill(self._small, rounding)
            rows = hidden[:, None]
            stubs = self._stubbed(self.layers, (rows,) if self._returns_tuples else rows)
            with stubs, _replaced(self._head, "forward", project), _substituted(self._small, substitution):
                positions = torch.zeros(len(rows), 1, dtype=torch.int64, device=self.device)
                return self._forward(self.model, self._blank(rows), positions)[0][:, 0]

        yield logits

    def _forward(self, model: Any, embeddings: Tensor, positions: Tensor, cache: Any = None) -> Any:
        extra = {"position_ids": positions} if "position_ids" in self._arguments else {}
        if cache is not None:  # transformers 5 renamed this argument
            extra["cache" if "cache" in self._arguments else "past_key_values"] = cache
        mask = torch.ones(len(positions), int(positions[0, -1]) + 1 if cache is not None else positions.shape[1])
        return model(inputs_embeds=embeddings, attention_mask=mask.to(positions), use_cache=cache is not None, **extra)

    def _blank(self, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(*hidden.shape[:2], self._embedding.embedding_dim)

    @contextmanager
    def _stubbed(self, layers: nn.ModuleList, result: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(_replaced(layer, "forward", lambda *args, **kwargs: result))
            yield

    def _fill(self, modules: list[nn.Module], rounding: Rounding = UNROUNDED) -> None:
        for module, name, _ in _parameters(modules):
            values = through(self._stored(f"{self._names[module]}.{name}").to(self.device), _casts(module, rounding))
            setattr(module, name, nn.Parameter(values.float(), requires_grad=False))

    def _key(self, name: str) -> str:
        """The checkpoint's key for a parameter, as from_pretrained would find it."""
        names = [name.replace(".mlp.gate.", ".block_sparse_moe.gate.")]
        tied = [f"{self._names[module]}.weight" for module in (self._head, self._embedding)]
        if name in tied and self.model.config.tie_word_embeddings:
            names += tied
        prefix = f"{self.model.base_model_prefix}."
        spellings = (s for n in names for s in (n, n.removeprefix(prefix), n.replace("lm_head", "embed_out")))
        return next((key for key in spellings if key in self.checkpoint.tensors), name)

    def _stored(self, name: str) -> Tensor:
        layer, fused, part = name.partition(".mlp.experts.")
        if not fused:
            return self.checkpoint.read(self._key(name))
        # In memory Mixtral's experts are stacked. On disk each has w1 (gate), w3 (up) and w2 (down).
        matrices = ("w1", "w3") if part == "gate_up_proj" else ("w2",)
        count = self.model.config.num_local_experts
        keys = (f"{layer}.block_sparse_moe.experts.{e}.{matrix}.weight" for e in range(count) for matrix in matrices)
        return torch.cat([self._stored(key) for key in keys]).unflatten(0, (count, -1))


def _parameters(modules: list[nn.Module]) -> list[tuple[nn.Module, str, nn.Parameter]]:
    return [(module, name, weight) for module in modules for name, weight in module.named_parameters(recurse=False)]


def _casts(module: nn.Module, rounding: Rounding) -> Casts:
    return rounding.other if isinstance(module, nn.Embedding) or "Norm" in type(module).__name__ else rounding.linear


def _rolled(values: Tensor, pads: list[int], direction: int) -> Tensor:
    if not any(pads):
        return values
    return torch.stack([row.roll(direction * pad, 0) for row, pad in zip(values, pads, strict=True)])


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _substituted(modules: list[nn.Module], substitution: Substitution) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            if substitution.tanh_gelu and type(module).__name__ == "GELUActivation":
                stack.enter_context(_replaced(module, "forward", partial(F.gelu, approximate="tanh")))
            if substitution.eps is not None and isinstance(module, nn.LayerNorm):
                stack.enter_context(_replaced(module, "eps", substitution.eps))
        yield
