"""This process's place among those that a launcher started."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from eagle.errors import Refusal, UserError
from eagle.outputs import Kind, claim


class Ranks:
    """The processes that `join_ranks` has connected, or else this one alone.

    A replica is one copy of the target: one rank, or all of them under tensor parallelism.
    """

    def __init__(self, tensor_parallel: bool = False) -> None:
        self.tensor_parallel = tensor_parallel
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.count = dist.get_world_size() if dist.is_initialized() else 1
        self.main = self.rank == 0
        self.replica = 0 if tensor_parallel else self.rank
        self.replicas = 1 if tensor_parallel else self.count
        self.leads_replica = self.main or not tensor_parallel

    def wait(self) -> None:
        self.total([0])

    def total(self, values: list[float]) -> list[float]:
        """Each value, summed over all ranks."""
        if self.count == 1:
            return values
        summed = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(summed)
        return summed.tolist()

    def mean(self, value: float) -> float:
        return self.total([value / self.count])[0]

    def any(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether it is set on some rank."""
        return [count > 0 for count in self.total([float(flag) for flag in flags])]

    def least(self, value: int) -> int:
        """The smallest value among the ranks of this replica."""
        if not self.tensor_parallel or self.count == 1:
            return value
        least = torch.tensor(value)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def agree(self, decision: bool) -> bool:
        """The ranks of one replica must take the same steps, whatever their clocks say."""
        return self.any([decision])[0] if self.tensor_parallel else decision

    @contextmanager
    def claim(self, folder: Path, *kinds: Kind) -> Iterator[None]:
        """The main rank claims the folder for all. If it is refused, so is every rank."""
        refusal: list[Refusal | None] = [None]
        with ExitStack() as claimed:
            if self.main:
                try:
                    claimed.enter_context(claim(folder, *kinds))
                except Refusal as error:
                    refusal[0] = error
            if self.count > 1:
                dist.broadcast_object_list(refusal, device=torch.device("cpu"))
            if refusal[0]:
                raise refusal[0]
            yield


def join_ranks(tensor_parallel: bool = False) -> Ranks:
    """Under a launcher, pick this process's GPU and connect to the other ranks, unless that has been done."""
    if _launcher_number("WORLD_SIZE", 1) > 1 and not dist.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(_launcher_number("LOCAL_RANK", 0))
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        timeout = timedelta(hours=12)  # ranks can wait long while others write data
        try:
            dist.init_process_group(backend, timeout=timeout)
        except ValueError as error:
            raise UserError(
                f"WORLD_SIZE={os.environ['WORLD_SIZE']} is set, but the ranks cannot connect: {error}; "
                "launch with torchrun, or unset it"
            ) from error
    return Ranks(tensor_parallel)


def _launcher_number(variable: str, default: int) -> int:
    value = os.environ.get(variable, default)
    try:
        return int(value)
    except ValueError as error:
        raise UserError(f"the environment variable {variable}={value} must be a whole number") from error
