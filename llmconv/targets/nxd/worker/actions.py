"""Answers each request, and says who is to blame for a failure."""

from __future__ import annotations

import os
import platform
import re
import shutil
from importlib import metadata, util
from pathlib import Path
from typing import Any, Callable

from .offline import go_offline


class Actions:
    """What `processes/worker.py` calls."""

    def __init__(self, advance: Callable[[int], None]) -> None:
        go_offline()
        self.session: Any = None

    def perform(self, action: str, **arguments: Any) -> dict[str, Any] | None:
        if action == "survey":
            found = {name: _version(name, module) for name, module in arguments["packages"].items()}
            versions = {name: version for name, version in found.items() if version}
            on_path = shutil.which(arguments["compiler"]) is not None
            return {"versions": {**versions, "python": platform.python_version()}, "compiler_on_path": on_path}
        if action == "load_on_cpu":  # or torch would import the Neuron SDK before the stand-ins are in place
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        from .session import Session

        self.session = self.session or Session()
        return getattr(self.session, action)(**arguments)

    def failure(self, error: Exception) -> tuple[str, bool]:
        return f"{type(error).__name__}: {error}", self.session is not None and self.session.blames_artifact(error)


def _version(name: str, module: str) -> str | None:
    """Of a package that is installed or is a checkout on the path, without importing it. None if it is not there."""
    spec = util.find_spec(module)
    if spec is None or spec.origin is None:
        return None
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        stated = Path(spec.origin).with_name("_version.py")
        found = re.search(r"__version__ = .([\w.]+)", stated.read_text()) if stated.is_file() else None
        return found[1] if found else "source"
