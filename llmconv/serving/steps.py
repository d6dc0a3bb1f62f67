"""Runs a GPU's next decode step while the host still checks the stopping criteria and streams the last token."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Step = Callable[[], Tensor]  # returns the logits of the next token


@contextmanager
def open_steps(stream: torch.cuda.Stream | None) -> Iterator[Callable[[Step], Step]]:
    """Yields a function that starts a step, and returns a function that gives the step's logits.

    With a `stream`, a step is launched there at once. The caller's kernels then run beside the step, and waiting for
    them does not wait for the step. The last step is wasted if its logits are never asked for. Without a `stream`, a
    step runs only when its logits are asked for.
    """
    if stream is None:
        yield lambda step: step
        return
    caller = torch.cuda.current_stream(stream.device)
    # A step's inputs must outlive its kernels, or PyTorch would give their memory to the caller's next tensor.
    running: list[Step] = []

    def wait() -> None:
        caller.wait_stream(stream)
        running.clear()

    def start(step: Step) -> Step:
        running.append(step)
        stream.wait_stream(caller)
        with torch.cuda.stream(stream):
            logits = step()

        def get_logits() -> Tensor:
            wait()
            return logits

        return get_logits

    try:
        yield start
    finally:
        wait()
