"""Finds the fleet's servers: those that nodes offer, or those that are already running."""

import asyncio
import json
import os
import secrets
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.sglang.node import send
from pppo_megatron.rollout.sglang.plan import Plan, plan_path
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

    async def switch(self, slot: int, log: Path, start: bool) -> None:
        reply = asyncio.get_running_loop().create_future()
        send(self.writer, order=len(self.replies), index=slot, log=str(log) if start else None)
        self.replies.append(reply)
        await asyncio.wait([reply, self.listening], return_when=asyncio.FIRST_COMPLETED)
        if error := reply.result() if reply.done() else "its node is gone":
            raise ServerFault(error)


async def offered_servers(plan: Plan, listener: socket.socket, nodes: int, work_dir: Path) -> list[Server]:
    """Wait for `nodes` nodes to call in."""
    arrivals: asyncio.Queue[tuple[dict, NodeLink]] = asyncio.Queue()

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ValueError, LookupError, TypeError, ConnectionError):
            offer = json.loads(await reader.readline())
            if secrets.compare_digest(offer["key"], plan.node_key):
                return arrivals.put_nowait((offer, NodeLink(reader, writer)))
        writer.close()

    door, path = await asyncio.start_server(greet, sock=listener), plan_path(work_dir)
    offers = []
    try:
        if plan.settings.nodes:
            draft = path.with_suffix(f".{os.getpid()}")
            draft.touch(0o600)
            draft.write_text(plan.model_dump_json(), encoding="utf-8")
            draft.replace(path)
        async with asyncio.timeout(plan.settings.start_seconds):
            for _ in range(nodes):
                offers.append(await arrivals.get())
    except TimeoutError:
        raise RunError(f"only {len(offers)} of the SGLang fleet's {nodes} node(s) called in") from None
    finally:
        door.close()
        path.unlink(missing_ok=True)
    servers: list[Server] = []
    for offer, link in sorted(offers, key=lambda pair: pair[0]["first_rank"] or 0):
        for slot, (url, gpus) in enumerate(offer["servers"]):
            switch = partial(link.switch, slot, path.with_name(f"server-{len(servers)}.log"))
            keys = plan.user_key, plan.admin_key
            servers.append(Server(len(servers), url, *keys, switch, offer["first_rank"], slot, gpus))
    return servers


async def attached_servers(urls: tuple[str, ...]) -> list[Server]:
    if not (admin_key := os.environ.get("SGLANG_ADMIN_API_KEY")):
        raise InputError(
            "to load weights into rollout.sglang.urls, set SGLANG_ADMIN_API_KEY to their admin key"
        )

    async def probe(url: str, start: bool) -> None:
        if start and not await is_ready(url):
            raise ServerFault("it does not answer")

    keys = os.environ.get("SGLANG_API_KEY", "none"), admin_key
    return [Server(index, url, *keys, partial(probe, url)) for index, url in enumerate(urls)]
