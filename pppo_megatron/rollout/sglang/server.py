"""The leader's view of one SGLang server."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json  # several times faster than `json` on long lists of ids

from pppo_megatron.errors import RunError
from pppo_megatron.rollout.sglang.levers import Levers

USER_PATHS = ("generate", "server_info")


class ServerFault(Exception):
    """A server died, hung or answered wrongly. Another may do its work."""


async def is_ready(url: str, path: str = "ready", seconds: float = 10) -> bool:
    try:
        async with asyncio.timeout(seconds), aiohttp.request("GET", f"{url}/{path}") as response:
            return response.status == 200
    except (aiohttp.ClientError, TimeoutError):
        return False


def parse_reply(content: bytes) -> Any:
    """JSON, with a sample's log-probs as plain numbers where SGLang sends a list for each token.

    Those thousands of lists would set off the garbage collector, many times for each reply. So it is paused until
    they are gone.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        reply = from_json(content)
        meta = reply.get("meta_info", {}) if isinstance(reply, dict) else {}
        if "output_token_logprobs" in meta:
            meta["output_token_logprobs"] = [entry[0] for entry in meta["output_token_logprobs"]]
        return reply
    finally:
        if was_collecting:
            gc.enable()


@dataclass(eq=False)
class Server:
    index: int
    url: str
    user_key: str = field(repr=False)
    admin_key: str = field(repr=False)
    switch: Callable[[bool], Awaitable[None]]
    """Stops the server and, given True, starts it afresh and waits until it is ready."""
    first_rank: int | None = None
    """The first trainer rank on its node."""
    slot: int = 0
    """Its place among its node's servers."""
    gpus: list[str] = field(default_factory=list)
    """Their UUIDs."""
    log: Path | None = None
    levers: Levers = field(default_factory=Levers)
    """As it reported them when it came up."""
    up: bool = False
    starts: int = 0
    checked_start: int = 0
    """The last of its starts after which all its weights were checked."""
    version: str | None = None
    """The weights that it was verified to hold. It is given no requests without any."""

    def __str__(self) -> str:
        return f"SGLang server {self.index} ({self.url})"

    async def call(self, session: aiohttp.ClientSession, path: str, body: Any, seconds: float | None) -> Any:
        """POST `body`, or GET without one. A refusal is a RunError, as any other server would refuse too."""
        key = self.user_key if path in USER_PATHS else self.admin_key
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        method = "GET" if body is None else "POST"
        data = None if body is None else to_json(body)
        try:
            async with (
                asyncio.timeout(seconds),
                session.request(method, f"{self.url}/{path}", data=data, headers=headers) as response,
            ):
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerFault(f"no answer to /{path} ({type(error).__name__})") from error
        if response.status != 200:
            problem = f"answered /{path} with {response.status}: {content[:500].decode(errors='replace')}"
            raise ServerFault(problem) if response.status >= 500 else RunError(f"{self} {problem}")
        return parse_reply(content) if response.content_type == "application/json" else None
