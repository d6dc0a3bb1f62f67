"""A compiler for tests, with a cache as AWS documents it. FAKE_COMPILER_CALLS gets a line for each graph compiled."""

import os
from pathlib import Path


def neuron_xla_compile(graph, flags, cache_key, **settings):
    cache = Path(os.environ.get("NEURON_COMPILE_CACHE_URL", "default-cache"))
    version = os.environ.get("FAKE_COMPILER_VERSION", "2.0")
    entry = cache / f"neuronxcc-{version}" / f"MODULE_{cache_key}+0" / "model.neff"
    if not entry.exists():
        print("Compiling with", flags)
        if "FAKE_COMPILER_FAILS" in os.environ:
            Path("log-neuron-cc.txt").write_text("the compiler's own account")
            raise RuntimeError("Failed compilation")
        with open(os.environ["FAKE_COMPILER_CALLS"], "a") as calls:
            print(cache_key, file=calls)
        entry.parent.mkdir(parents=True)
        entry.write_bytes(f"NEFF{version}\n".encode() + graph)
    return entry.read_bytes()
