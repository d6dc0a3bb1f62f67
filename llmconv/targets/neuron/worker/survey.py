"""Which packages this environment has. Imports none of them, so it is quick and works where they are broken."""

from __future__ import annotations

import platform
import shutil
from importlib import metadata, util
from pathlib import Path
from typing import Any

PACKAGES = {
    "transformers-neuronx": "transformers_neuronx",
    "transformers": "transformers",
    "torch": "torch",
    "numpy": "numpy",
    "safetensors": "safetensors",
    "torch-neuronx": "torch_neuronx",
    "libneuronxla": "libneuronxla",
    "neuronx-cc": "neuronxcc",
}


def survey() -> dict[str, Any]:
    versions = {name: _version(name) or "source" for name, module in PACKAGES.items() if util.find_spec(module)}
    library = util.find_spec("transformers_neuronx")
    folders = library.submodule_search_locations or [] if library else []
    has_code = any(Path(folder, "compiler.py").is_file() for folder in folders)
    named = library is not None or _version("transformers-neuronx") is not None
    return {
        "versions": {**versions, "python": platform.python_version()},
        "placeholder": named and not has_code,
        "compiler_on_path": shutil.which("neuronx-cc") is not None,
    }


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
