"""Real fleets of tiny models, and what the tests do with them."""

import json
import os
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tiny import END, log_probs

from pppo_megatron.errors import InputError
from pppo_megatron.rollout.engine import STOCK, Request, Sampling
from pppo_megatron.rollout.handover import hand_over
from pppo_megatron.rollout.sglang.engine import SglangEngine
from pppo_megatron.rollout.sglang.plan import find_python
from pppo_megatron.rollout.sglang.settings import SglangSettings
from pppo_megatron.world import World

CONTEXT = 128
PROMPT = [7, 3, 9, 30, 41, 5, 22, 8]
CPU = World(torch.device("cpu"))


def sglang_is_absent():
    with suppress(InputError):
        return not find_python(SglangSettings(), cuda=False)
    return True


NEEDS_SERVERS = [
    pytest.mark.sglang,
    pytest.mark.slow,
    pytest.mark.skipif(sglang_is_absent(), reason="run tools/setup_sglang_cpu.sh"),
]


def saved(model, folder):
    """The tensors of a saved checkpoint, which for experts are not those of the state dict."""
    model.save_pretrained(folder)
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


@contextmanager
def started(model, folder, decoding=STOCK, **settings):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder / "model")
    settings = SglangSettings(**{"bucket_megabytes": 0.05} | settings)
    with closing(
        SglangEngine(settings, folder / "model", model.dtype, [END], CONTEXT, CPU, folder, decoding)
    ) as engine:
        yield engine


@contextmanager
def attached(owner, model, folder, count=None, decoding=STOCK, **settings):
    """A second engine that is given only the addresses and keys of the first one's servers."""
    servers = owner.fleet.servers[:count]
    keys = {"SGLANG_API_KEY": servers[0].user_key, "SGLANG_ADMIN_API_KEY": servers[0].admin_key}
    given = {"urls": [server.url for server in servers], "tensor_parallel": owner.settings.tensor_parallel}
    with (
        patch.dict(os.environ, keys),
        started(model, folder, decoding, placement="disaggregated", **given | settings) as engine,
    ):
        yield engine


def sync(engine, tensors, version=0):
    engine.sleep()
    hand_over(engine, tensors.items(), version)


def sample(engine, *requests):
    """Every sample, in the order of the requests."""
    for request in requests:
        engine.submit(request)
    samples = drain(engine)
    return sorted(samples, key=lambda sample: (requests.index(sample.request), sample.index))


def drain(engine):
    return [sample for samples in iter(engine.poll, []) for sample in samples]


def gap(engine, model, sampling=Sampling()):  # noqa: B008
    """The worst log-prob error, over enough samples to reach every server."""
    samples = sample(engine, Request(PROMPT, 8, 12, 5, sampling, log_probs=True))
    wanted = [log_probs(model, PROMPT, s.tokens, sampling.temperature) for s in samples]
    return max(
        (w - torch.tensor(s.log_probs)).abs().max().item() for w, s in zip(wanted, samples, strict=True)
    )


def call(server, path, body=None, key=None):
    """Talk to a server behind the engine's back."""
    key = server.admin_key if key is None else key
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(urllib.request.Request(f"{server.url}/{path}", data, headers), timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


@contextmanager
def slowed(server, seconds):
    call(server, "slow_down", {"forward_sleep_time": seconds})
    try:
        yield
    finally:
        call(server, "slow_down", {"forward_sleep_time": None})


def running_requests(server):
    return json.loads(call(server, "v1/loads", key=server.user_key)[1])["loads"][0]["num_running_reqs"]


def processes(server):
    """A server's main process, then its workers."""
    port = int(server.url.rpartition(":")[2])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(c.status == "LISTEN" and c.laddr.port == port for c in child.net_connections()):
                return [child, *child.children(recursive=True)]
    raise AssertionError(f"{server} is not running")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def text_of(folder: Path):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(
        errors="replace"
    )
