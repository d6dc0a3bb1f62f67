"""The Triton kernels compile for a GPU. Triton's interpreter, which runs them without one, accepts more."""

from importlib import import_module

import pytest

triton = pytest.importorskip("triton")

HALF, FLOAT = "*bf16", "*fp32"
NORM = dict.fromkeys(("hidden", "bias", "weight", "normed"), HALF) | {"eps": "fp32", "SIZE": 48, "WIDTH": 64}
GATE = {"up_and_gate": HALF, "result": HALF, "SIZE": 96, "BLOCK": 256}
PARTS = dict.fromkeys(("sums", "tops", "totals"), FLOAT) | {"SIZE": 24, "WIDTH": 32}
ATTENTION = PARTS | {"qkv": HALF, "caches": "*i64", "new_position": "*i32", "padding": "*i64", "layer": "i32"}
ATTENTION |= {
    "scale": "fp32",
    "window": "i32",
    "HEADS": 2,
    "KV_HEADS": 2,
    "INTERLEAVED": False,
    "BLOCK": 4,
    "STAGES": 3,
}
# Each is a module, a kernel, and for each argument its type or its constant value.
KERNELS = {
    "norm": ("decode_layers", "_add_and_norm", NORM | {"update": FLOAT, "TERMS": 4}),
    "unsplit-norm": ("decode_layers", "_add_and_norm", NORM | {"update": HALF, "TERMS": 1}),
    "first-norm": ("decode_layers", "_add_and_norm", NORM | {"update": None, "bias": None, "TERMS": 0}),
    "silu": ("decode_layers", "_activate", GATE | {"GELU": False}),
    "gelu": ("decode_layers", "_activate", GATE | {"GELU": True}),
    "rope": (
        "decode_attention",
        "_attend_to_part",
        ATTENTION | {"cos": FLOAT, "sin": FLOAT, "slopes": None, "ROTARY": 8},
    ),
    "alibi": (
        "decode_attention",
        "_attend_to_part",
        ATTENTION | {"cos": None, "sin": None, "slopes": FLOAT, "ROTARY": 0},
    ),
    "join": ("decode_attention", "_join_parts", PARTS | {"context": HALF, "parts": "i32", "PARTS": 32}),
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("case", KERNELS)
def test_a_kernel_compiles_and_waits_for_its_inputs_if_it_starts_early(case, capability, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module, name, arguments = KERNELS[case]
    kernel, early = getattr(import_module(f"llmconv.targets.deepspeed.{module}"), name), capability >= 90
    constants = {key: value for key, value in arguments.items() if not isinstance(value, str)} | {"EARLY": early}
    signature = {key: "constexpr" if key in constants else arguments[key] for key in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    ptx = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32)).asm["ptx"]
    assert ("griddepcontrol.wait" in ptx) == early
    if early:  # only the norm's weight may be read sooner
        before = ptx.partition("griddepcontrol.wait")[0]
        assert "st.global" not in before and before.count("ld.global") <= (name == "_add_and_norm")
