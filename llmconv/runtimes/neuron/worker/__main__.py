"""`python worker FD` answers requests on the pipe FD. The folder is loaded as a package of its own, outside llmconv."""

import importlib
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules would shadow others of the same name
    package = sys.modules["llmconv_worker"] = types.ModuleType("llmconv_worker")
    package.__path__ = [str(Path(__file__).parent)]
    importlib.import_module("llmconv_worker.server").serve(int(sys.argv[1]))
