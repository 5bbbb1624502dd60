"""The processes of a run, and the small messages that pass between them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pppo_megatron.errors import InputError, RunError

CONTROL_TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class World:
    """The defaults describe a lone process, which needs no process group."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    control: Any = None
    """A gloo group with a long time-out: ranks wait here through a rollout, which outlasts NCCL's watchdog."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def broadcast[T](self, value: T) -> T:
        """The leader's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.control)
        return box[0]

    def gather_on_leader[T](self, value: T) -> list[T]:
        """Every rank's value on the leader, and nothing on the others. No value is padded to another's size."""
        if not self.leads:
            dist.send_object_list([value], 0, self.control)
            return []
        return [value, *(self._receive(rank) for rank in range(1, self.size))]

    def scatter[T](self, values: list[T]) -> T:
        """This rank's own of the leader's `values`, which has one for each rank. The other ranks' are not read."""
        if not self.leads:
            return self._receive(0)
        for rank in range(1, self.size):
            dist.send_object_list([values[rank]], rank, self.control)
        return values[0]

    def lead[T](self, work: Callable[[], T]) -> T:
        """Do `work` on the leader alone. Its result, or its refusal, reaches every rank."""
        outcome: Any = None
        if self.leads:
            try:
                outcome = work()
            except (InputError, RunError) as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, InputError | RunError):
            raise outcome
        return outcome

    def barrier(self) -> None:
        """Wait until every rank is here."""
        if self.size > 1:
            dist.barrier(self.control)

    def for_another_thread(self) -> "World":
        """The same ranks with a group of their own, as two threads' messages must not mix. All ranks call this."""
        return replace(self, control=dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT))

    def _receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, rank, self.control)
        return box[0]


def started_as_rank() -> bool:
    """Whether torchrun or a launch has started this process as one of a run's ranks.

    `RANK` alone does not say so: in NVIDIA's PyTorch images, Pyxis sets it for a lone task too.
    """
    has_peers = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return "RANK" in os.environ and (has_peers or "TORCHELASTIC_RUN_ID" in os.environ)


def local_device() -> torch.device:
    """This rank's GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def emulates_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU with no instructions for bfloat16, on which float32 is several times faster."""
    return device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def collective_backend(device: torch.device) -> str:
    """torch's name for the library that moves tensors between such devices."""
    return "nccl" if device.type == "cuda" else "gloo"


def _configure_nccl() -> None:
    """Set NCCL up as SGLang's servers do. torch and NCCL read these variables once, for the first group.

    From torch 2.15, "nccl" means a new back end unless told otherwise. It cannot form a group with a server, which
    uses the old one. It also connects every group at once, used or not, and each takes GPU memory.
    """
    os.environ["TORCH_DIST_USE_NCCL2"] = "0"
    os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # both ends of a connection must agree


@contextmanager
def joined_world() -> Iterator[World]:
    """Join the ranks that torchrun's variables describe, or form a world of one."""
    device = local_device()
    env = os.environ
    size = int(env.get("WORLD_SIZE", 1))
    rank = int(env.get("RANK", 0)) if size > 1 else 0
    local_size = int(env.get("LOCAL_WORLD_SIZE", size))
    if local_size == size:  # one machine: listen on loopback alone
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")
        env.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        _configure_nccl()
        torch.cuda.set_device(device)
    backend = collective_backend(device)
    if size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        patience = timedelta(hours=1)  # NCCL's own ten minutes could run out during a large save
        try:
            dist.init_process_group(backend, env.get("PPPO_RENDEZVOUS"), patience, world_size=size, rank=rank)
        except dist.DistError as error:  # such as a port in use
            raise RunError(f"the ranks cannot meet: {str(error).splitlines()[0]}") from error
    control: Any = dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT)
    try:
        yield World(device, rank, size, int(env.get("LOCAL_RANK", 0)), local_size, control)
    except BaseException:
        if size == 1:  # with other ranks, which may be dead, shutting down in order could hang
            dist.destroy_process_group()
        raise
    dist.barrier(control)
    dist.destroy_process_group()
