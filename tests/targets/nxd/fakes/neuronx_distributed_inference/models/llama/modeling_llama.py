"""Compiles and loads with the files that AWS's class uses. Its device is llmconv's emulator."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch


class Config:
    @staticmethod
    def load(folder, **changes):
        return SimpleNamespace(**json.loads(Path(folder, "neuron_config.json").read_text()) | changes)


class NeuronLlamaForCausalLM:
    def __init__(self, folder, config=None):
        self.config = config or Config.load(folder)

    @staticmethod
    def get_config_cls():
        return Config

    def compile(self, folder):
        assert self.config.neuron_config["skip_sharding"], "would look for the source's weights"
        work = Path(os.environ["BASE_COMPILE_WORK_DIR"])
        work.mkdir(exist_ok=True)
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "neuron_config.json").write_text(json.dumps(vars(self.config) | {"rewritten": True}))
        (work / "model.hlo").write_text(os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "this machine"))
        subprocess.run(["neuronx-cc", "compile"], cwd=work, check=True)
        Path(folder, "model.pt").write_bytes((work / "model.neff").read_bytes())

    def load(self, folder):
        assert Path(folder, "model.pt").read_text().startswith("NEFF")
        if "FAKE_NO_DEVICE" in os.environ:
            raise RuntimeError("The Neuron runtime could not be initialized")
        from llmconv.targets.nxd.options import NxdOptions
        from tests.converting import engine_for

        settings = self.config.neuron_config
        options = NxdOptions(degree=settings["tp_degree"], dtype="f32", max_length=settings["seq_len"])
        self.engine, self.traced_model = engine_for(Path(folder), options), torch.jit.script(torch.nn.Identity())

    def reset(self):
        self.engine.start()

    def __call__(self, input_ids, attention_mask, position_ids):
        start = int(position_ids[0, 0])
        assert attention_mask.shape[1] == (start or input_ids.shape[1])
        mask = torch.ones(len(input_ids), start + input_ids.shape[1], dtype=torch.int64)
        return SimpleNamespace(logits=self.engine.step(input_ids, mask, last_only=True))
