"""Temporary changes to transformers' modules."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from llmconv.reference.rounding import Substitution
from llmconv.transformers_compat import is_exact_gelu, is_tanh_gelu


@contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the duration of the context."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def stub_modules(modules: Iterable[nn.Module], result: Any) -> Iterator[None]:
    """Makes each module return `result` without computing anything."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(patch_attribute(module, "forward", lambda *args, **kwargs: result))
        yield


@contextmanager
def apply_substitution(modules: Iterable[nn.Module], substitution: Substitution) -> Iterator[None]:
    """Makes the modules use the runtime's allowed approximations."""
    with ExitStack() as stack:
        for module in modules:
            if substitution.tanh_gelu and (is_exact_gelu(module) or isinstance(module, nn.GELU)):
                stack.enter_context(patch_attribute(module, "forward", partial(F.gelu, approximate="tanh")))
            if substitution.exact_gelu and is_tanh_gelu(module):
                stack.enter_context(patch_attribute(module, "forward", F.gelu))
            if substitution.eps is not None and isinstance(module, nn.LayerNorm):
                stack.enter_context(patch_attribute(module, "eps", substitution.eps))
        yield
