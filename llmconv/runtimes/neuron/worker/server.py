"""The worker's side of the conversation: a request in, any number of `advance` replies out, then one last reply."""

from __future__ import annotations

import json
import os
import traceback
from typing import Any

from .faults import Inconclusive, MalformedGraph
from .survey import survey

LONGEST_CAUSE = 1000


def serve(pipe: int) -> None:
    # The library and its children get no standard input, so that nothing can take a request or wait for an answer.
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def reply(**message: Any) -> None:
        os.write(pipe, json.dumps(message).encode() + b"\n")

    session = None
    for line in requests:
        request = json.loads(line)
        action = request.pop("action")
        try:
            if action == "survey":
                reply(result=survey())
                continue
            if session is None:
                # torch would otherwise import the real Neuron packages before the stand-ins are in place.
                if action == "interpret":
                    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
                from .session import Session

                session = Session(lambda units: reply(advance=units))
            reply(result=getattr(session, action)(**request) or {})
        except Exception as error:
            traceback.print_exc()
            cause = str(error) if isinstance(error, Inconclusive) else f"{type(error).__name__}: {error}"
            blamed = session is not None and blames_artifact(error, session.interpreted)
            reply(**{"rejected" if blamed else "failed": cause[:LONGEST_CAUSE]})


def blames_artifact(error: Exception, interpreted: bool) -> bool:
    """Whether the library turned the files down, as against a fault of this machine, the SDK or the worker."""
    if isinstance(error, RuntimeError):
        # torch reports a tensor of the wrong size this way. So do its allocator and the Neuron runtime their troubles.
        return interpreted and "allocate" not in str(error)
    return isinstance(error, (MalformedGraph, AssertionError, LookupError, ValueError, FileNotFoundError))
