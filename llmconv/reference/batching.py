"""Runs several forward passes through a layer side by side, so that they read each large weight only once.

The probes differ in length, padding and KV cache, so they cannot form one batch. But MoE experts and linear layers
treat each token alone. So each pass pauses when it reaches one, and one call computes the tokens of all the passes.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from llmconv.reference.patching import patch_attribute

MIN_BATCHED_ELEMENTS = 2**18  # for a smaller matrix, pausing costs more than it saves
MAX_TOKENS = 2048  # enough for the built-in probes; the user's prompts can have a hundred times as many

Result = TypeVar("Result")

_thread = threading.local()  # its `scheduler` is the greenlet that is inside `run_together`


@dataclass(frozen=True)
class _Call:
    """A call of `call_batched` that waits for its result."""

    key: Hashable
    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]
    caller: greenlet


def run_together(functions: Iterable[Callable[[], Result]], max_tokens: float = MAX_TOKENS) -> list[Result]:
    """Returns the result of each function. They run in turn, each until it ends or calls `call_batched`.

    A paused function keeps its activations in memory. So once the paused calls have `max_tokens` tokens, the remaining
    functions wait until the paused functions have ended.

    A function may itself call `run_together`. Its batched calls are then batched again with the other functions' calls.
    """
    results: dict[int, Result] = {}

    def run(number: int, function: Callable[[], Result]) -> None:
        results[number] = function()

    tasks = [greenlet(partial(run, number, function)) for number, function in enumerate(functions)]
    for task in tasks:
        task.gr_context = copy_context()
    unstarted = deque(tasks)
    outer_scheduler, _thread.scheduler = getattr(_thread, "scheduler", None), getcurrent()
    try:
        while unstarted:
            calls, tokens = [], 0
            while unstarted and tokens < max_tokens:
                if call := unstarted.popleft().switch():
                    calls.append(call)
                    tokens += len(call.arguments[0])
            while calls:
                calls = _resume(calls, outer_scheduler)
    finally:
        try:
            for task in tasks:
                task.throw()  # after an exception, this unwinds the functions that are still paused
        finally:
            _thread.scheduler = outer_scheduler
    return [results[number] for number in range(len(tasks))]


def call_batched(key: Hashable, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Returns `function(*arguments)`, where the arguments and the result have one row for each token.

    Inside `run_together`, the calls that have the same `key` become one call, of the first caller's `function`.
    """
    scheduler = getattr(_thread, "scheduler", None)
    if scheduler is None or scheduler is getcurrent():
        return function(*arguments)
    return scheduler.switch(_Call(key, function, arguments, getcurrent()))


def is_large_linear(module: nn.Module) -> bool:
    """Returns whether a module is a plain linear layer whose calls are worth batching."""
    return type(module) is nn.Linear and module.weight.numel() >= MIN_BATCHED_ELEMENTS


@contextmanager
def batch_calls(
    modules: Iterable[nn.Module], key: Hashable, open_context: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Enters `open_context()`, and makes each module compute its tokens through `call_batched`.

    The passes share the modules and torch's stack of function modes. So a pass leaves its context whenever it pauses,
    and enters a new one when it resumes. Contexts that have the same `key` must give the modules the same results.
    """
    modules, stack = list(modules), ExitStack()

    def resume() -> None:
        stack.enter_context(open_context())
        for module in modules:
            stack.enter_context(patch_attribute(module, "forward", partial(pause, module)))

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        with open_context():
            return module.forward(*args, **kwargs)

    def pause(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        stack.close()
        if kwargs or not all(isinstance(each, Tensor) and each.shape[:-1] == args[0].shape[:-1] for each in args):
            output = forward(module, *args, **kwargs)
        else:
            rows = [each.reshape(-1, each.shape[-1]) for each in args]
            output = call_batched((module, key, *(each.dtype for each in rows)), partial(forward, module), *rows)
            output = output.reshape(*args[0].shape[:-1], output.shape[-1])
        resume()
        return output

    with stack:
        resume()
        yield


def _resume(calls: list[_Call], outer_scheduler: greenlet | None) -> list[_Call]:
    """Gives each caller its result, and returns the calls at which they pause next."""
    batches: dict[Hashable, list[_Call]] = defaultdict(list)
    for call in calls:
        batches[call.key].append(call)
    paused = (
        call.caller.switch(rows)
        for batch in batches.values()
        for call, rows in zip(batch, _run(batch, outer_scheduler), strict=True)
    )
    return [call for call in paused if call]


def _run(calls: list[_Call], outer_scheduler: greenlet | None) -> Iterable[Tensor]:
    """Runs the calls as one, and returns each call's rows of the result.

    Inside another `run_together`, the joined call goes to `outer_scheduler`, which may join it with more calls.
    """
    columns = zip(*(call.arguments for call in calls), strict=True)
    _thread.scheduler = outer_scheduler
    result = call_batched(calls[0].key, calls[0].function, *(torch.cat(column) for column in columns))
    _thread.scheduler = getcurrent()
    return result.split([len(call.arguments[0]) for call in calls])
