"""Three ways to move a bucket of weights from the trainer's ranks into the servers."""

import base64
import pickle
import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.distributed_c10d import GroupName
from torch.multiprocessing import reductions

from pppo_megatron.errors import RunError
from pppo_megatron.model.hf_files import write_file
from pppo_megatron.rollout.engine import NamedTensors
from pppo_megatron.rollout.sglang.background import Background
from pppo_megatron.rollout.sglang.fleet import Fleet
from pppo_megatron.rollout.sglang.plan import fresh_key, gpu_uuid
from pppo_megatron.rollout.sglang.server import Server, ServerFault
from pppo_megatron.world import World, collective_backend

Bucket = dict[str, Tensor]
FLAT: dict[str, Any] = {"load_format": "flattened_bucket", "flush_cache": False}
# Places among the arguments of torch's `rebuild_cuda_tensor` and `rebuild_tensor`.
DEVICE_ARGUMENT = 6
STORAGE_ARGUMENT = 1


def buckets(tensors: NamedTensors, dtype: torch.dtype, limit: float) -> Iterator[Bucket]:
    """The tensors as `dtype`, in groups that each end once they hold `limit` bytes."""
    bucket: Bucket = {}
    size = 0
    for name, tensor in tensors:
        bucket[name] = tensor.detach().to(dtype).contiguous()
        size += bucket[name].nbytes
        if size >= limit:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


def flatten(bucket: Bucket, out: Tensor | None = None) -> Tensor:
    """The bucket's bytes end to end, which is SGLang's `flattened_bucket` format."""
    return torch.cat([tensor.view(-1).view(torch.uint8) for tensor in bucket.values()], out=out)


@dataclass
class Route:
    """Every rank calls `begin`, then `send` for each bucket; the leader calls `finish` for each server."""

    fleet: Fleet
    background: Background
    world: World

    def begin(self) -> None:
        self.background.run(self.fleet.post("begin_weight_update"))

    def send(self, bucket: Bucket) -> None:
        raise NotImplementedError

    async def finish(self, server: Server) -> None:
        await self.fleet.call(server, "end_weight_update")

    def close(self) -> None:
        pass


class Handle:
    """Pickles as a reference to a tensor's memory, for one other process to open."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, arguments = reductions.reduce_tensor(self.tensor)
        portable = list(arguments)
        if self.tensor.is_cuda:  # a server numbers its GPUs differently, and takes a UUID instead
            portable[DEVICE_ARGUMENT] = gpu_uuid(portable[DEVICE_ARGUMENT])
        else:
            portable[STORAGE_ARGUMENT] = StorageHandle(self.tensor.untyped_storage())
        return rebuild, tuple(portable)


@dataclass
class StorageHandle:
    """By file name: torch's default, a descriptor, reaches only processes of the same family."""

    storage: torch.UntypedStorage

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.storage._share_filename_cpu_()
        self.storage._shared_incref()
        return reductions.rebuild_storage_filename, (torch.storage.TypedStorage, *name, torch.uint8)


class Shared(Route):
    """Each rank of a server reads the bucket from the memory of the trainer rank on its own GPU."""

    _buffer: Tensor | None = None

    def send(self, bucket: Bucket) -> None:
        feeders = self.world.broadcast({server.index: self.feeders(server) for server in self.fleet.up})
        readers = []  # each is a server and one of its ranks
        for index, ranks in feeders.items():
            readers += [(index, r) for r, feeder in enumerate(ranks) if feeder == self.world.rank]
        flat = flatten(bucket, self._shared_memory(bucket)) if readers else torch.empty(0)
        payloads = self.world.gather({reader: self.payload(bucket, flat) for reader in readers})

        async def load(server: Server) -> None:
            handles = [payloads[feeder][server.index, r] for r, feeder in enumerate(feeders[server.index])]
            await self.fleet.call(
                server, "update_weights_from_tensor", serialized_named_tensors=handles, **FLAT
            )

        self.background.run(self.fleet.each(load))
        self.world.barrier()  # `flat` must outlive the reading

    def _shared_memory(self, bucket: Bucket) -> Tensor | None:
        """Room for a bucket on a CPU, kept from sync to sync. Any other tensor would be copied again to be shared."""
        if any(tensor.is_cuda for tensor in bucket.values()):
            return None
        size = sum(tensor.nbytes for tensor in bucket.values())
        if self._buffer is None or len(self._buffer) < size:
            storage = torch.UntypedStorage._new_using_filename_cpu(size)
            self._buffer = torch.empty(0, dtype=torch.uint8).set_(storage)
        return self._buffer[:size]

    def feeders(self, server: Server) -> list[int]:
        """For each of the server's ranks, the trainer rank on the same GPU."""
        assert server.first_rank is not None
        width = self.fleet.settings.tensor_parallel
        return [server.first_rank + (server.slot * width + r) % self.world.local_size for r in range(width)]

    @staticmethod
    def payload(bucket: Bucket, flat: Tensor) -> str:
        """A handle to `flat` and the layout of its tensors, as one reader's request takes them."""
        metadata = []
        start = 0
        for name, tensor in bucket.items():
            span = {"start_idx": start, "end_idx": start + tensor.nbytes, "numel": tensor.nbytes}
            metadata.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **span))
            start += tensor.nbytes
        return base64.b64encode(
            pickle.dumps({"flattened_tensor": Handle(flat), "metadata": metadata})
        ).decode()

    def close(self) -> None:
        self._buffer = None


@dataclass
class Broadcast(Route):
    """The leader forms a group with each server, so that one server's death stalls no other."""

    host: str
    groups: dict[Server, tuple[int, Any]] = field(default_factory=dict)
    """The group that each server joined, and at which of its starts."""

    def begin(self) -> None:
        own = self.world.gather(gpu_uuid(self.world.device.index) if self.world.device.type == "cuda" else "")
        refuse_shared_gpus(self.fleet.servers, own)
        super().begin()
        for server, (start, _) in list(self.groups.items()):
            if not server.up or start != server.starts:
                self.leave(server)
        for server in self.fleet.up:
            if server not in self.groups:
                self.join(server)

    def join(self, server: Server) -> None:
        """Form a process group of this rank and the server's ranks."""
        refuse_bound_default_group()
        size = 1 + self.fleet.settings.tensor_parallel
        name = f"pppo-{fresh_key()[:12]}"
        backend = collective_backend(self.world.device)
        timeout = timedelta(seconds=self.fleet.settings.hang_seconds * 2)
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((self.host, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(self.host, port, size, True, timeout, False, master_listen_fd=listener.detach())
        order = {"master_address": self.host, "master_port": port, "rank_offset": 1, "world_size": size}
        joining = self.background.start(
            self.fleet.post("init_weights_update_group", [server], group_name=name, backend=backend, **order)
        )
        # torch has no public way to form a group outside its own world. This is the call that SGLang makes.
        try:
            group, _ = distributed_c10d._new_process_group_helper(
                size, 0, [], backend, dist.PrefixStore(name, store), GroupName(name), timeout=timeout
            )
            distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
            self.groups[server] = server.starts, group
        except RuntimeError as error:
            self.background.loop.call_soon_threadsafe(self.fleet.drop, server, error)
        joining.result()
        self.background.run(self.fleet.settle())

    def send(self, bucket: Bucket) -> None:
        if not (servers := self.fleet.up):
            return
        layout: dict[str, Any] = {
            "names": list(bucket),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.values()],
        }

        async def receive(server: Server) -> None:
            name = self.groups[server][1].group_name
            await self.fleet.call(
                server, "update_weights_from_distributed", group_name=name, **layout, **FLAT
            )

        flat = flatten(bucket)
        receiving = self.background.start(self.fleet.each(receive))
        sends = {server: self.groups[server][1].broadcast(flat, 0) for server in servers}
        receiving.result()
        for server, sending in sends.items():
            if server.up:
                sending.wait()
            else:
                self.leave(server)

    def leave(self, server: Server) -> None:
        distributed_c10d._abort_process_group(self.groups.pop(server)[1])

    def close(self) -> None:
        for server, (_, group) in list(self.groups.items()):
            name = group.group_name
            self.leave(server)
            if self.fleet.settings.urls:  # these servers live on
                with suppress(ServerFault, RunError):
                    self.background.run(
                        self.fleet.call(server, "destroy_weights_update_group", 10, group_name=name)
                    )


def refuse_bound_default_group() -> None:
    """torch would split a new group off the trainer's own, which holds no server, and the sync would hang."""
    if dist.is_initialized() and distributed_c10d._get_default_group().bound_device_id:
        raise RunError(
            "this process chose torch's new NCCL back end before the run began, and that cannot reach SGLang's "
            "servers: start it with TORCH_DIST_USE_NCCL2=0, or set rollout.sglang.sync=disk"
        )


def refuse_shared_gpus(servers: list[Server], trainer_gpus: list[str]) -> None:
    """`trainer_gpus` are UUIDs, as the servers' are."""
    for server in servers:
        if shared := set(server.gpus) & set(trainer_gpus):
            raise RunError(
                f"{server} is on the trainer's GPU {min(shared)}, and NCCL cannot broadcast between two ranks "
                "on one GPU: give it other GPUs, or use rollout.sglang.placement=colocated"
            )


@dataclass
class Disk(Route):
    """The leader writes a checkpoint, which stays until the next, for any server that restarts."""

    root: Path

    def begin(self) -> None:
        self.close()
        self.folder = self.root / fresh_key()[:12]  # a new name, as network disks cache old ones
        self.files = 0

    def send(self, bucket: Bucket) -> None:
        if self.world.leads:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.files += 1
            write_file(
                {name: t.to("cpu", copy=True) for name, t in bucket.items()},
                self.folder / f"{self.files}.safetensors",
            )

    async def finish(self, server: Server) -> None:
        source = {"model_path": str(self.folder), "load_format": "safetensors", "flush_cache": False}
        await self.fleet.call(server, "update_weights_from_disk", self.fleet.settings.start_seconds, **source)

    def close(self) -> None:
        if self.world.leads:
            shutil.rmtree(self.root, ignore_errors=True)
