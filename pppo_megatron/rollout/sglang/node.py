"""Starts and stops one node's servers on the leader's orders, and ends them when the leader is gone.

Trainer nodes run this inside their first rank. A node that only samples runs
`python -m pppo_megatron.rollout.sglang.node OUTPUT_DIR`, before or after the trainer starts.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.sglang import plugin
from pppo_megatron.rollout.sglang.plan import FleetSetup, assign_gpus, gpu_uuid, is_loopback, plan_path
from pppo_megatron.rollout.sglang.server import is_ready
from pppo_megatron.rollout.sglang.settings import SglangSettings

NOT_INHERITED = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|(MASTER|TORCHELASTIC)_.*"  # torchrun's would mislead a server's own ranks
    r"|PYTORCH_.*ALLOC_CONF"  # the memory saver needs the plain allocator
    r"|SGLANG_RETURN_ORIGINAL_LOGPROB"  # it would give log-probs from before the temperature
)


def send(writer: asyncio.StreamWriter, **message: Any) -> None:
    """The leader and a node talk in lines of JSON."""
    writer.write(json.dumps(message).encode() + b"\n")


class ServerProcess:
    """One server of this node. It keeps its GPUs and its address over restarts."""

    def __init__(self, setup: FleetSetup, host: str, gpus: range) -> None:
        self.setup = setup
        self.host = host
        self.gpus = gpus
        self.process: subprocess.Popen | None = None
        # Bound but not listening: the server can take this port, and nothing else is given it meanwhile.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind((host, 0))
        self.port = self.reservation.getsockname()[1]
        self.url = f"http://{host}:{self.port}"

    def environment(self, scratch: Path, flags: list[str]) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not NOT_INHERITED.fullmatch(name)}
        env |= {"SGLANG_HOST_IP": self.host, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
        # By default a server's ranks meet at a TCP store that listens on every interface.
        env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
        if is_loopback(self.host):
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self.setup.cuda:
            visible = env.get("CUDA_VISIBLE_DEVICES")
            names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in self.gpus]
            return env | {"CUDA_VISIBLE_DEVICES": ",".join(names)}

        cores = ",".join(map(str, os.sched_getaffinity(0)))
        env.setdefault("OMP_NUM_THREADS", "1")
        env["SGLANG_USE_CPU_ENGINE"] = "1"
        env["TORCHDYNAMO_DISABLE"] = "1"
        env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([cores] * self.setup.settings.tensor_parallel)
        # A tensor-parallel server that finds NCCL uses it, GPU or not.
        env["SGLANG_NCCL_SO_PATH"] = os.devnull
        if any(flag.rpartition("=")[2] == plugin.SHARED_BACKEND for flag in flags):
            env["TRITON_INTERPRET"] = "1"
        return env

    async def start(self, flags: list[str], log: Path) -> str | None:
        """Returns why the server did not come up, if it did not."""
        setup = self.setup
        self.scratch = tempfile.TemporaryDirectory(prefix="pppo-sglang-")
        command = [str(setup.python), "-P", str(Path(__file__).with_name("serve.py")), str(os.getpid())]
        flags = [*flags, f"--host={self.host}", f"--port={self.port}"]
        flags += [f"--api-key={setup.user_key}", f"--admin-api-key={setup.admin_key}"]
        with log.open("ab") as out:
            self.process = process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=out,
                env=self.environment(Path(self.scratch.name), flags),
                process_group=0,
            )
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(flags).encode())
        while process.poll() is None:
            if await is_ready(self.url):
                return None
            await asyncio.sleep(0.25)
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-12:])[-3000:]
        return f"it exited with status {process.returncode}; {log} ends:\n{tail}"

    def stop(self) -> None:
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # a server holds nothing worth saving
            self.process.wait()
            self.process = None
            self.scratch.cleanup()


def node_gpus(settings: SglangSettings, cuda: bool, ranks: int) -> list[range]:
    """The GPUs of each of this node's servers, where the trainer has `ranks` ranks."""
    if cuda:
        return assign_gpus(settings, torch.cuda.device_count(), ranks)
    return [range(0)] * (settings.servers or 1)


async def supervise(setup: FleetSetup, placement: list[range], first_rank: int | None) -> None:
    """Serve the leader until it hangs up. `first_rank` is this node's first trainer rank, if it has any."""
    reader, writer = await asyncio.open_connection(*setup.leader)
    host = writer.get_extra_info("sockname")[0]
    servers = [ServerProcess(setup, host, gpus) for gpus in placement]

    async def obey(order: int, index: int, flags: list[str] | None, log: str) -> None:
        """Stop a server and, given flags, start it."""
        servers[index].stop()
        error = await servers[index].start(flags, Path(log)) if flags else None
        send(writer, order=order, error=error)

    try:
        offer = [(server.url, list(map(gpu_uuid, server.gpus))) for server in servers]
        send(writer, key=setup.node_key, first_rank=first_rank, servers=offer)
        async with asyncio.TaskGroup() as orders:
            with suppress(ConnectionError):
                async for line in reader:
                    orders.create_task(obey(**json.loads(line)))
            for server in servers:
                server.stop()  # which also ends any start that is under way
    finally:
        for server in servers:
            server.stop()
            server.reservation.close()
        writer.close()


async def join(work_dir: Path, seconds: float) -> None:
    """Wait up to `seconds` for a trainer to ask for this node, then serve it."""
    for _ in range(int(seconds * 2) + 1):
        with suppress(OSError):  # no set-up yet, or that of a run that crashed
            setup = FleetSetup.model_validate_json(plan_path(work_dir).read_bytes())
            return await supervise(setup, node_gpus(setup.settings, setup.cuda, 0), None)
        await asyncio.sleep(0.5)
    raise RunError(f"no trainer with rollout.sglang.nodes set asked for this node in {work_dir}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run this node's SGLang servers until the trainer ends.")
    parser.add_argument("output_dir", type=Path, help="the run's output folder, on a shared disk")
    parser.add_argument("--wait", type=float, default=1200, help="seconds to wait for the trainer")
    arguments = parser.parse_args()
    try:
        asyncio.run(join(arguments.output_dir, arguments.wait))
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
