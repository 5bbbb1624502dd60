"""Which servers are up: starting and checking them, dropping those that fail, and bringing them back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import aiohttp

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.sglang.levers import Levers
from pppo_megatron.rollout.sglang.server import Server, ServerFault
from pppo_megatron.rollout.sglang.settings import SglangSettings

logger = logging.getLogger(__name__)
Action = Callable[[Server], Awaitable[Any]]


class Fleet:
    """Lives on the background loop. Only the leader's has servers, so elsewhere its methods do nothing."""

    def __init__(self, settings: SglangSettings, dtype: str, context: int, routes: bool = False) -> None:
        self.settings = settings
        self.dtype = dtype
        self.context = context
        self.routes = routes
        """Whether servers must return an MoE model's routes."""
        self.servers: list[Server] = []
        self.may_start = False
        """False while a new server would miss part of a sync, or take the trainer's memory."""
        self.reload: Action | None = None
        """Gives a restarted server the current weights, where the route can do that without the trainer."""
        self.on_change: Callable[[], None] = lambda: None
        self.switching: dict[Server, asyncio.Task] = {}
        """The servers that are starting or stopping."""
        self.last_fault = ""

    async def open(self, servers: list[Server]) -> None:
        """Start every server. If one fails, this raises at once, and may be called again."""
        self.servers = servers

        async def start(server: Server) -> None:
            try:
                await self._start(server)
            except ServerFault as fault:
                raise RunError(f"{server} did not start: {fault}") from None

        starting = [asyncio.create_task(start(server)) for server in servers]
        try:
            await asyncio.gather(*starting)
        finally:
            for task in starting:
                task.cancel()

    async def close(self) -> None:
        await self.session.close()

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        """A connection a request: SGLang closes idle ones, and losing that race would look like a death."""
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    @property
    def up(self) -> list[Server]:
        return [server for server in self.servers if server.up]

    async def call(self, server: Server, path: str, seconds: float | None = None, **body: Any) -> Any:
        return await server.call(self.session, path, body, seconds or self.settings.hang_seconds)

    async def flush(self, server: Server) -> None:
        """Empty the cache, waiting for a health probe or an abandoned request that is still running."""
        await self.call(server, f"flush_cache?timeout={self.settings.hang_seconds / 2}")

    async def each(self, action: Action, servers: list[Server] | None = None) -> None:
        """Act on every server that is up, at once, dropping those that fail."""

        async def attempt(server: Server) -> None:
            try:
                await action(server)
            except ServerFault as fault:
                self.drop(server, fault)

        await asyncio.gather(*map(attempt, servers or self.up))

    async def post(self, path: str, servers: list[Server] | None = None, **body: Any) -> None:
        await self.each(lambda server: self.call(server, path, **body), servers)

    def drop(self, server: Server, fault: Exception) -> None:
        """Take a server's work from it, and stop it or, where that is allowed now, restart it."""
        if server.up:
            server.up = False
            server.version = None
            self.last_fault = f"{server} failed: {fault}"
            if server.log:
                self.last_fault += f"; see {server.log}"
            logger.warning("%s. Its work goes to the others.", self.last_fault)
            self._switch(server, self.may_start)
            self.on_change()

    async def settle(self) -> None:
        """Wait until no server is starting or stopping."""
        while self.switching:
            await asyncio.gather(*self.switching.values())

    async def revive(self) -> None:
        """Begin to restart every server that is down."""
        await self.settle()
        for server in self.servers:
            if not server.up:
                self._switch(server, True)

    def lost(self) -> RunError:
        return RunError(f"no SGLang server is left with the current weights. {self.last_fault}")

    def _switch(self, server: Server, start: bool) -> None:
        async def switch() -> None:
            try:
                await (self._start(server) if start else self._stop(server))
                if start and self.reload:
                    await self.reload(server)
            except (ServerFault, InputError, RunError) as fault:
                server.up = False
                self.last_fault = f"{server} did not restart: {fault}"
                logger.warning("%s", self.last_fault)
                await self._stop(server)
            finally:
                del self.switching[server]
                self.on_change()

        self.switching[server] = asyncio.create_task(switch())

    async def _stop(self, server: Server) -> None:
        with suppress(ServerFault, TimeoutError):  # its node is gone, or silent
            await asyncio.wait_for(server.switch(False), self.settings.hang_seconds)

    async def _start(self, server: Server) -> None:
        try:
            await asyncio.wait_for(server.switch(True), self.settings.start_seconds)
        except TimeoutError:
            raise ServerFault("it was not ready within rollout.sglang.start_seconds") from None
        info = await server.call(self.session, "server_info", None, self.settings.hang_seconds)
        self.check(server, info)
        server.levers = Levers.of_server(info)
        if self.settings.urls:
            with suppress(RunError):  # refused unless an earlier run died in the middle of an update
                await self.call(server, "end_weight_update")
        server.up = True
        server.starts += 1
        logger.info("%s is up", server)

    def check(self, server: Server, info: dict[str, Any]) -> None:
        """Refuse a server whose `/server_info` does not fit the run."""
        needs = {
            "version": ("1.0.x", info["version"].startswith("1.0.")),
            "dtype": (self.dtype, info["dtype"] in (self.dtype, "auto")),
            "tp_size": (self.settings.tensor_parallel, info["tp_size"] == self.settings.tensor_parallel),
            "max_req_input_len": (f"{self.context} or more", info["max_req_input_len"] >= self.context),
        }
        for name, (wanted, met) in needs.items():
            if not met:
                raise InputError(f"{server} has {name} = {info[name]}, but this run needs {wanted}")
        if self.routes and not info["enable_return_routed_experts"]:
            raise InputError(
                f"{server} does not say which experts it used: start it with --enable-return-routed-experts, "
                "or set rollout.replay_routing=false"
            )
        if not info["enable_priority_scheduling"]:
            logger.warning(
                "%s lacks --enable-priority-scheduling, so continuations wait behind outputs", server
            )
