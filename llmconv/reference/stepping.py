"""Runs transformers' own forward pass of any model, pausing ahead of each table, each layer and the head.

Several passes, of several models, can so go up the layers side by side, and a layer's weights are read once for all
of them. Nothing here knows what a model does between those stages.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from math import nan
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from llmconv.reference.model import empty_model
from llmconv.reference.weights import Experts, StoredWeights
from llmconv.report import Place
from llmconv.source.skeleton import decoder_layers


class SteppedModel:
    """A model whose passes pause. It has its weights, or fetches them itself as an offloaded one does."""

    def __init__(self, model: Any) -> None:
        self.model, layers = model, decoder_layers(model)
        inside = set(layers.modules())
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding) and module not in inside]
        self.stages: dict[nn.Module, Place] = dict.fromkeys(tables, Place(stage="embedding"))
        self.stages |= {layer: Place(stage="layer", layer=index) for index, layer in enumerate(layers)}
        self.stages[model.get_output_embeddings()] = Place(stage="head")
        for stage, place in self.stages.items():
            stage.register_forward_pre_hook(partial(Pass.before, place), with_kwargs=True)
            stage.register_forward_hook(Pass.after)

    def loaded(self, stage: nn.Module) -> AbstractContextManager[None]:
        """Gives a stage its weights for the length of the block."""
        return nullcontext()


class StreamedModel(SteppedModel):
    """The model of `config` in f32. Its tensors have these `keys` on disk, and `read` gives them."""

    def __init__(self, config: Any, keys: Iterable[str], read: Callable[[str], Tensor]) -> None:
        super().__init__(empty_model(config))
        self._weights = StoredWeights(self.model, keys, read)
        self._names = {module: name for name, module in self.model.named_modules()}
        staged = {module for stage in self.stages for module in stage.modules()}
        self._empty(staged)
        self._fill(module for module in self._names if module not in staged)
        for name, buffer in self.model.named_buffers():
            if self._weights.keys(name):
                buffer.copy_(self._weights.read(name))

    def embedding_table(self) -> Tensor:
        """The table of tokens, in its stored dtype."""
        return self._weights.read(f"{self._names[self.model.get_input_embeddings()]}.weight")

    @contextmanager
    def loaded(self, stage: nn.Module) -> Iterator[None]:
        self._fill(stage.modules())
        try:
            yield
        finally:
            self._empty(stage.modules())

    def _fill(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for own, weight in list(module.named_parameters(recurse=False)):
                name = f"{self._names[module]}.{own}".lstrip(".")
                if weight.dim() == 3 and len(self._weights.keys(name)) >= len(weight) > 2:  # keys for each expert
                    vars(module)[own] = Experts(partial(self._weights.read, name), (torch.float32,))
                else:
                    setattr(module, own, nn.Parameter(self._weights.read(name).float(), requires_grad=False))

    @staticmethod
    def _empty(modules: Iterable[nn.Module]) -> None:
        """One NaN stands for each tensor, so that a model which uses it outside its stage cannot pass."""
        for module in modules:
            for own, weight in list(module.named_parameters(recurse=False)):
                module._parameters[own] = nn.Parameter(torch.tensor(nan).expand(weight.shape), requires_grad=False)


class Pass(greenlet):
    """One forward pass. It gives logits only at the positions `kept`, where those are named."""

    def __init__(self, model: SteppedModel, ids: Tensor, kept: Tensor | None) -> None:
        super().__init__()
        self._model, self._ids, self._kept = model.model, ids, kept
        self.place: Place | None = None  # of the stage that comes next; None before the start and after the end
        self._stage: Any = None
        self._arguments: tuple[tuple, dict[str, Any]] = (), {}
        self._substitute: Tensor | None = None
        self._output: Tensor | None = None

    def run(self) -> None:
        logits = self._model(input_ids=self._ids, attention_mask=torch.ones_like(self._ids), use_cache=False).logits
        self.place, self._output, self._arguments = None, logits.float(), ((), {})

    def advance(self, substitute: Tensor | None = None) -> Any:
        """Runs up to the next pause. Returns the output of the stage that it passed, or at the end the logits.

        With `substitute`, the model goes on from that in place of the stage's own output.
        """
        self._substitute = substitute
        self.switch()
        output, self._output, self._substitute = self._output, None, None
        return output

    @property
    def stage(self) -> nn.Module:
        return self._stage

    @property
    def hidden(self) -> Tensor:
        """The input of the stage that comes next."""
        args, kwargs = self._arguments
        return args[0] if args else kwargs["hidden_states"]

    def stage_as_function(self) -> Callable[[Tensor], Tensor]:
        """The next stage as a function of its input, with the masks and positions of this pass."""
        stage, (args, kwargs) = self._stage, self._arguments

        def run(hidden: Tensor) -> Tensor:
            given = ((hidden, *args[1:]), kwargs) if args else ((), kwargs | {"hidden_states": hidden})
            return _first(stage.forward(*given[0], **given[1]))

        return run

    @staticmethod
    def before(place: Place, stage: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """The hook ahead of a stage."""
        self = getcurrent()
        assert isinstance(self, Pass) and self.parent is not None
        if place.stage == "head" and self._kept is not None:
            args = (args[0][:, self._kept], *args[1:])
        self.place, self._stage, self._arguments = place, stage, (args, kwargs)
        self.parent.switch()
        return args, kwargs

    @staticmethod
    def after(stage: nn.Module, args: tuple, output: Any) -> Any:
        """The hook behind a stage. It hands on copies, since models add to their hidden states in place."""
        self = getcurrent()
        assert isinstance(self, Pass)
        if self.place is None or self.place.layer is None:
            return output
        self._output = _first(output).clone()
        if self._substitute is None:
            return output
        given = self._substitute.clone()
        return given if isinstance(output, Tensor) else type(output)([given, *output[1:]])


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
