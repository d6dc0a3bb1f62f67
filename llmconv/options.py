"""The settings that an artifact is built and checked for."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from llmconv.errors import InputError

Target = Literal["neuron", "deepspeed"]
Dtype = Literal["f32", "f16", "bf16"]
Level = Literal["emulator", "graph", "device"]

DEFAULT_LENGTH = 2048
DEFAULT_MAX_KL = 5e-2  # a larger mean KL fails
WARN_KL = 5e-3
MIN_HEADROOM = 4.0  # f16's largest value over a layer's largest
HALF_RATIO_LIMIT = 3.0  # a layer's half-precision error over the source layer's own
MAX_DEGREE = 1024
MAX_BATCH = 4096
MAX_LENGTH = 2**20

_SPELLINGS: dict[Dtype, tuple[str, ...]] = {
    "f32": ("f32", "fp32", "float32", "float", "single", "full"),
    "f16": ("f16", "fp16", "float16", "half"),
    "bf16": ("bf16", "bfloat16", "bfp16"),
}


def parse_dtype(name: object) -> Dtype:
    """Accept any usual spelling of a dtype, or a `torch.dtype`."""
    spelling = str(name).lower().removeprefix("torch.")
    for dtype, spellings in _SPELLINGS.items():
        if spelling in spellings:
            return dtype
    raise InputError("bad-option", f"'{name}' is not a dtype that llmconv writes. Use f32, f16 or bf16.")


class Options(BaseModel):
    """Everything that the user chose or that was chosen for them, with no default left open."""

    model_config = ConfigDict(frozen=True)

    target: Target
    degree: int = Field(ge=1, le=MAX_DEGREE)  # --tp or --mp
    dtype: Dtype  # --amp or --dtype
    max_length: int = Field(ge=1, le=MAX_LENGTH)  # --n-positions or --max-tokens
    max_kl: float = Field(default=DEFAULT_MAX_KL, gt=0, allow_inf_nan=False)
    # Neuron only. DeepSpeed takes any batch size at run time.
    batch_size: int = Field(default=1, ge=1, le=MAX_BATCH)
    keep_architecture: bool = False
    format: Literal["split", "safetensors"] = "split"
    compile: bool = False
    instance: str | None = None
