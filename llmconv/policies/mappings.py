"""How a module's stored tensors correspond to roles. Each mapping knows both directions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from llmconv.policies.model import Lazy, Roles, joined
from llmconv.policies.spec import Spec

LEAVES = ("weight", "bias")


@dataclass(frozen=True)
class Plain:
    """A module that holds one part: a table, a norm or an `nn.Linear`."""

    module: str
    part: str
    transposed: bool = False  # GPT-2's Conv1D stores [in, out]

    def split(self, stored: Lazy, leaf: str, spec: Spec) -> Roles:
        """The roles that one stored tensor holds. `leaf` is `weight` or `bias`."""
        return {f"{self.part}.{leaf}": stored}

    def fuse(self, roles: Roles, leaf: str, spec: Spec) -> Lazy:
        """The stored tensor that holds these roles: the inverse of `split`."""
        return roles[f"{self.part}.{leaf}"]

    def read(self, find: Callable[[str], Lazy], wanted: set[str], spec: Spec) -> Roles:
        """This module's roles among those `wanted`. `find` gives the tensor stored under a key."""
        roles: Roles = {}
        for leaf in LEAVES:
            if f"{self.part}.{leaf}" in wanted:
                roles |= self.split(self._as_stored(find(f"{self.module}.{leaf}")), leaf, spec)
        return roles

    def write(self, roles: Roles, spec: Spec) -> Iterator[tuple[str, str, Lazy]]:
        """The key, the (first) role and the value of each stored tensor."""
        for leaf in LEAVES:
            if (role := f"{self.part}.{leaf}") in roles:
                yield f"{self.module}.{leaf}", role, self._as_stored(self.fuse(roles, leaf, spec))

    def _as_stored(self, lazy: Lazy) -> Lazy:
        return lazy.transposed() if self.transposed else lazy


@dataclass(frozen=True)
class FusedQKV(Plain):
    """One module for q, k and v: as three blocks, or with `per_head` as [head, q/k/v, channel]."""

    part: str = "q"
    per_head: bool = False

    def split(self, stored: Lazy, leaf: str, spec: Spec) -> Roles:
        def third(index: int, fused: Tensor) -> Tensor:
            return fused.unflatten(0, (self._groups(spec), 3, -1))[:, index].flatten(0, 1)

        shape = (stored.shape[0] // 3, *stored.shape[1:])
        return {f"{part}.{leaf}": stored.moved(partial(third, index), shape) for index, part in enumerate("qkv")}

    def fuse(self, roles: Roles, leaf: str, spec: Spec) -> Lazy:
        return joined([roles[f"{part}.{leaf}"] for part in "qkv"], self._groups(spec))

    def _groups(self, spec: Spec) -> int:
        return spec.heads if self.per_head else 1
