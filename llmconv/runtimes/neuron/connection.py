"""A worker process in the Neuron environment, and the conversation with it.

A request is a line of JSON on the worker's standard input. Replies are lines of JSON on a pipe of their own, so
whatever the library or the compiler prints goes to the log and cannot be taken for one.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from llmconv.errors import ArtifactError, MachineError
from llmconv.progress import Advance

WORKER = Path(__file__).with_name("worker")
POLL_SECONDS = 0.2
TAIL_BYTES = 600

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # the library calls torch.load, which older versions leave unrestricted
}


class Connection:
    """Entering starts the worker. Leaving ends it and its children, and removes `scratch`."""

    def __init__(self, python: Path) -> None:
        self.python = python

    def __enter__(self) -> "Connection":
        with contextlib.ExitStack() as stack:
            self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmconv-neuron-")))
            self.log = self.scratch / "worker.log"
            self._unread = b""
            self._replies, theirs = os.pipe()
            stack.callback(os.close, self._replies)
            try:
                with self.log.open("ab") as log:
                    self._process = subprocess.Popen(
                        [self.python, WORKER, str(theirs)],
                        bufsize=0,
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        pass_fds=[theirs],
                        cwd=self.scratch,  # the compiler litters its working folder
                        env=os.environ | ENVIRONMENT | {"TMPDIR": str(self.scratch)},
                        start_new_session=True,
                    )
            except OSError as error:
                raise MachineError(
                    "neuron-python",
                    f"{self.python} cannot be run: {error.strerror}. "
                    "Point --neuron-python or LLMCONV_NEURON_PYTHON at the Neuron environment's bin/python.",
                ) from error
            finally:
                os.close(theirs)
            stack.enter_context(self._process)
            stack.callback(self._kill)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def ask(self, action: str, patience: float, advance: Advance | None = None, **arguments: Any) -> dict[str, Any]:
        """Send a request and wait for its result. `patience` is the longest silence, in seconds."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the wait below says how it ended
            self._process.stdin.write(json.dumps({"action": action, **arguments}).encode() + b"\n")
        while True:
            line = self._next_line(action, patience)
            try:
                reply = json.loads(line)
            except ValueError:
                reply = None
            match reply:
                case {"result": dict(result)}:
                    return result
                case {"advance": int(units)}:
                    if advance:
                        advance(units)
                case {"rejected": str(cause)}:
                    raise ArtifactError("runtime-rejected", f"transformers-neuronx rejects the artifact: {cause}")
                case {"failed": str(cause)}:
                    raise MachineError("neuron-failed", f"The Neuron worker failed at '{action}': {cause}")
                case _:
                    raise MachineError("neuron-protocol", f"The Neuron worker sent {line[:80]!r}, which is no reply.")

    def _next_line(self, action: str, patience: float) -> bytes:
        deadline = time.monotonic() + patience
        while b"\n" not in self._unread:
            # A child of the worker may hold the pipe open, so the end of the pipe is not the only sign of a crash.
            ended = self._process.poll() is not None
            ready = select.select([self._replies], [], [], 0 if ended else POLL_SECONDS)[0]
            if ready and (data := os.read(self._replies, 65536)):
                self._unread += data
            elif ended:
                raise MachineError("neuron-crashed", self._obituary(action))
            elif time.monotonic() > deadline:
                raise MachineError(
                    "neuron-timeout",
                    f"The Neuron worker was silent for {patience:g} s at '{action}', and was stopped. {self._tail()}",
                )
            elif ready:
                time.sleep(POLL_SECONDS)
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _obituary(self, action: str) -> str:
        status = self._process.returncode
        how = f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
        return f"The Neuron worker in {self.python} ended with {how} at '{action}'.{hint} {self._tail()}"

    def _tail(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - TAIL_BYTES))
            text = log.read(TAIL_BYTES).decode(errors="replace").strip()
        return f"Its last output: {text!r}" if text else "It printed nothing."

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of ended processes
            os.killpg(self._process.pid, signal.SIGKILL)
