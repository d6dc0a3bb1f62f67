"""Programmatic dependent launch, with which a Hopper GPU starts a kernel while the kernel before it still runs.

cuBLAS's matmuls use it too, so each matmul sets itself up during the small kernel that computes its input.
"""
# mypy: allow-untyped-defs
# Triton reads a kernel's annotations as its own types.

import torch
import triton
import triton.language as tl


def choose_launch_options(device: torch.device) -> dict[str, bool]:
    """Returns the keywords for launching a kernel that starts with `wait_for_inputs(EARLY)`."""
    is_hopper_or_later = (
        device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device)[0] >= 9
    )
    if is_hopper_or_later and hasattr(tl.extra.cuda, "gdc_wait"):  # Triton added `launch_pdl` with this function
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    """Lets the next kernel start, and waits until the earlier kernels have ended.

    Before this call, a kernel must write nothing, and may read only weights.
    """
    if EARLY:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1
        )
