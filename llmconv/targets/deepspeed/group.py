"""This process's place among the ranks that hold one model."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from llmconv.errors import InputError


@dataclass(frozen=True)
class Group:
    """This rank's device and number, and the process group of all ranks."""

    device: torch.device
    rank: int = 0
    ranks: "dist.ProcessGroup | None" = None  # None where one process holds the whole model

    @property
    def backend(self) -> str:
        return "none" if self.ranks is None else str(dist.get_backend(self.ranks))

    def agree(self, tensor: Tensor) -> Tensor:
        """Rank 0's value, on every rank."""
        if self.ranks is None:
            return tensor
        shared = tensor.to(self.device, copy=True)
        dist.broadcast(shared, 0, self.ranks)
        return shared.to(tensor.device)


def join(degree: int, rendezvous: str = "env://") -> Group:
    """Take a GPU and meet the other ranks, as the variables that torchrun and deepspeed set describe them."""
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if degree not in (1, world):
        raise InputError(
            "wrong-world-size",
            f"The artifact is split over {degree} ranks, and this job has {world}. "
            f"Start it with `torchrun --nproc-per-node {degree}`, or convert again with --mp {world}.",
        )
    gpus = torch.cuda.device_count()
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    device = torch.device("cuda", torch.cuda.current_device())
    if degree == 1:
        return Group(device)
    if not dist.is_initialized():
        here = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", world)))
        if here == world:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        backend = "nccl" if here <= gpus else "gloo"  # NCCL refuses two ranks on one GPU
        dist.init_process_group(backend, rendezvous, rank=int(os.environ["RANK"]), world_size=world)

    import deepspeed

    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
    return Group(device, dist.get_rank(), dist.group.WORLD)
