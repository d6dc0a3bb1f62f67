"""The compiler's wrapper, for tests. Like AWS's, it locks its cache, caches failures and runs a bare `neuronx-cc`."""

import os
import re
import subprocess
import tempfile
from pathlib import Path


def neuron_xla_compile(graph, flags, cache_key, **settings):
    named = re.search(r"--cache_dir[= ](\S+)", os.environ.get("NEURON_CC_FLAGS", ""))
    cache = named[1] if named else os.environ.get("NEURON_COMPILE_CACHE_URL", os.environ["FAKE_DEFAULT_CACHE"])
    entry = Path(cache, f"neuronxcc-{os.environ.get('FAKE_COMPILER_VERSION', '2.0')}", f"MODULE_{cache_key}+0")
    if (entry / "model.log").exists():
        raise RuntimeError("Got a cached failed neff")
    if not (entry / "model.neff").exists():
        entry.mkdir(parents=True, exist_ok=True)
        (entry / "model.lock").touch(exist_ok=False)  # AWS's would wait for ever
        print("Compiling with", flags, flush=True)
        work = Path("/tmp", os.environ["USER"], "neuroncc_compile_workdir")
        work.mkdir(exist_ok=True)
        work = Path(tempfile.mkdtemp(dir=work))
        (work / "model.hlo").write_bytes(graph)
        failed = subprocess.run(["neuronx-cc", "compile"], cwd=work).returncode
        (entry / "model.lock").unlink()
        if failed:
            (entry / "model.log").touch()
            raise RuntimeError("Failed compilation")
        (entry / "model.neff").write_bytes((work / "model.neff").read_bytes())
    return (entry / "model.neff").read_bytes()
