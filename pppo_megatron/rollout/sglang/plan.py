"""What every node must know to start its servers."""

import json
import os
import secrets
import socket
import sys
from importlib.metadata import distributions
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import torch
from pydantic import BaseModel, Field

from pppo_megatron.errors import InputError
from pppo_megatron.rollout.sglang.levers import Levers
from pppo_megatron.rollout.sglang.settings import SglangSettings
from pppo_megatron.world import World

CONTEXT_MARGIN = 6  # SGLang refuses a prompt that comes closer than this to its context length


def fresh_key() -> str:
    return secrets.token_hex(24)


class FleetSetup(BaseModel):
    """What the first rank tells each node. A server's flags come later, with each order to start it."""

    settings: SglangSettings
    python: Path
    cuda: bool
    leader: tuple[str, int]
    """Where the first rank listens for nodes."""
    node_key: str = Field(default_factory=fresh_key, repr=False)
    user_key: str = Field(default_factory=fresh_key, repr=False)
    admin_key: str = Field(default_factory=fresh_key, repr=False)


def plan_path(work_dir: Path) -> Path:
    """Where nodes outside the trainer find the set-up. It is private, and goes once they have all read it."""
    return work_dir / "sglang" / "plan.json"


def is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback


def resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise InputError(f"cannot find the address of {host!r}, which the SGLang fleet needs") from error


def leader_host(settings: SglangSettings, world: World) -> str:
    """Loopback, unless another machine has to reach this one."""
    remote = any(not is_loopback(resolve(urlsplit(url).hostname or url)) for url in settings.urls)
    if not (remote or settings.nodes or world.size > world.local_size):
        return "127.0.0.1"
    return resolve(os.environ.get("SGLANG_HOST_IP") or socket.gethostname())


def find_python(settings: SglangSettings, cuda: bool) -> Path:
    """The Python that runs the servers."""
    python = settings.python
    if python is None and any(distributions(name="sglang")):
        python = Path(sys.executable)
    elif python is None and not cuda:
        python = Path(__file__).parents[3] / ".venv-sglang/bin/python"
    if python is None or not (python.is_file() and os.access(python, os.X_OK)):
        place = f" at {python}" if python else ""
        raise InputError(
            f"no Python with SGLang{place}: install SGLang 1.0 here, set "
            "rollout.sglang.python or, on a machine with no GPU, run tools/setup_sglang_cpu.sh"
        )
    return python.absolute()


def server_flags(
    settings: SglangSettings,
    model: Path,
    dtype: str,
    context: int,
    cuda: bool,
    levers: Levers,
    routes: bool = False,
) -> list[str]:
    """The arguments that all the run's servers have. The user's come last, and so win."""
    flags = [
        f"--model-path={model}",
        "--load-format=dummy",  # the weights come from the trainer
        "--skip-tokenizer-init",
        f"--dtype={dtype}",
        "--enable-fp32-lm-head",  # as in the trainer; otherwise the logits are rounded to the model's type
        f"--context-length={context + CONTEXT_MARGIN}",
        f"--tp-size={settings.tensor_parallel}",
        # Otherwise CUDA graphs end at 256 rows on an H100, and larger batches run without.
        f"--max-running-requests={settings.requests_per_server}",
        "--enable-priority-scheduling",
        "--disable-priority-preemption",
        "--sleep-on-idle",
        "--log-level-http=warning",
    ]
    if not cuda:
        flags += ["--device=cpu", "--attention-backend=torch_native"]
        flags += [f"--max-total-tokens={max(32768, 4 * context)}"]
    elif settings.colocated:
        flags += ["--enable-memory-saver"]
    if routes:
        flags += ["--enable-return-routed-experts"]
    return [*flags, *levers.flags, *settings.flags]


def write_model_folder(folder: Path, config: dict, end_ids: list[int]) -> Path:
    """Servers see the shape alone. Given the real folder, they would also stop at its own end tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": end_ids}))
    return folder


def assign_gpus(settings: SglangSettings, gpus: int, ranks: int) -> list[range]:
    """Each server's GPUs, on a node whose first `ranks` GPUs are the trainer's."""
    free = range(ranks) if settings.colocated else range(ranks, gpus)
    width = settings.tensor_parallel
    count = settings.servers or max(1, len(free) // width)
    if count * width > len(free):
        raise InputError(
            f"{count} {settings.placement} SGLang server(s) of {width} GPU(s) each do not fit on a node with "
            f"{gpus} GPU(s), {ranks} of them the trainer's: change rollout.sglang.servers, "
            "tensor_parallel, placement or nodes, or give the trainer fewer with parallel.data"
        )
    return [free[index * width : (index + 1) * width] for index in range(count)]


def gpu_uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
