"""Keeps this process off the network. The library holds code for S3 and for EC2's instance metadata."""

from __future__ import annotations

import socket
import sys
from typing import Any

LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"}
TRAFFIC = {"socket.connect", "socket.sendto", "socket.sendmsg"}


def go_offline() -> None:
    """From now on Python code here, and in any fork, can neither look up a host nor reach one. It cannot be undone."""
    sys.addaudithook(_refuse)


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    if event in LOOKUPS or (event in TRAFFIC and arguments[0].family != socket.AF_UNIX):
        raise PermissionError(f"llmconv's worker may not use the network, and something called {event}.")
