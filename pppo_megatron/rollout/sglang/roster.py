"""Finds the fleet's servers: those that nodes offer, or those that are already running."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.sglang.node import send
from pppo_megatron.rollout.sglang.plan import FleetSetup, plan_path
from pppo_megatron.rollout.sglang.server import Server, ServerFault, is_ready


class NodeLink:
    """The leader's end of a connection to a node. Closing it, even by dying, ends that node's servers."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.replies: list[asyncio.Future[str | None]] = []
        self.listening = asyncio.create_task(self.listen(reader))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(ConnectionError):
                async for line in reader:
                    reply = json.loads(line)
                    self.replies[reply["order"]].set_result(reply["error"])
        finally:
            self.writer.close()

    async def switch(self, slot: int, flags: Callable[[], list[str]], log: Path, start: bool) -> None:
        """Have the node stop its server number `slot` and, with `start`, start it and wait until it is ready."""
        reply = asyncio.get_running_loop().create_future()
        send(self.writer, order=len(self.replies), index=slot, flags=flags() if start else None, log=str(log))
        self.replies.append(reply)
        await asyncio.wait([reply, self.listening], return_when=asyncio.FIRST_COMPLETED)
        error = reply.result() if reply.done() else "its node is gone"
        if error:
            raise ServerFault(error)


async def offered_servers(
    setup: FleetSetup, flags: Callable[[], list[str]], listener: socket.socket, nodes: int, work_dir: Path
) -> list[Server]:
    """Wait for `nodes` nodes to call in. `flags` gives a server's arguments whenever one is started."""
    arrivals: asyncio.Queue[tuple[dict, NodeLink]] = asyncio.Queue()

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ValueError, LookupError, TypeError, ConnectionError):
            offer = json.loads(await reader.readline())
            if secrets.compare_digest(offer["key"], setup.node_key):
                arrivals.put_nowait((offer, NodeLink(reader, writer)))
                return
        writer.close()

    listening = await asyncio.start_server(greet, sock=listener)
    path = plan_path(work_dir)
    offers = []
    try:
        if setup.settings.nodes:
            unfinished = path.with_suffix(f".{os.getpid()}")
            unfinished.touch(0o600)
            unfinished.write_text(setup.model_dump_json(), encoding="utf-8")
            unfinished.replace(path)
        async with asyncio.timeout(setup.settings.start_seconds):
            for _ in range(nodes):
                offers.append(await arrivals.get())
    except TimeoutError:
        raise RunError(f"only {len(offers)} of the SGLang fleet's {nodes} node(s) called in") from None
    finally:
        listening.close()
        path.unlink(missing_ok=True)

    servers: list[Server] = []
    for offer, link in sorted(offers, key=lambda pair: pair[0]["first_rank"] or 0):
        for slot, (url, gpus) in enumerate(offer["servers"]):
            index = len(servers)
            log = path.with_name(f"server-{index}.log")
            switch = partial(link.switch, slot, flags, log)
            keys = setup.user_key, setup.admin_key
            servers.append(Server(index, url, *keys, switch, offer["first_rank"], slot, gpus, log))
    return servers


async def attached_servers(urls: tuple[str, ...]) -> list[Server]:
    """Servers that the user started. They are never stopped, and "starting" one is asking whether it answers."""
    if not (admin_key := os.environ.get("SGLANG_ADMIN_API_KEY")):
        raise InputError(
            "to load weights into rollout.sglang.urls, set SGLANG_ADMIN_API_KEY to their admin key"
        )

    async def probe(url: str, start: bool) -> None:
        if start and not await is_ready(url):
            raise ServerFault("it does not answer")

    keys = os.environ.get("SGLANG_API_KEY", "none"), admin_key
    return [Server(index, url, *keys, partial(probe, url)) for index, url in enumerate(urls)]
