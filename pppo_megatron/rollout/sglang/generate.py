"""One sample from one server: what `/generate` is asked, and what is checked in its reply."""

from base64 import b64decode
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from pppo_megatron.errors import RunError
from pppo_megatron.rollout.engine import Decoding, Request, Sample, route_type
from pppo_megatron.rollout.sglang.fleet import Fleet
from pppo_megatron.rollout.sglang.server import Server, ServerFault

FIRST_PIECE = 32
LONGEST_PIECE = 512
"""Servers have no tokenizer, so with stop strings a sample is asked for in pieces that double up to this many
tokens. Each piece finds the earlier ones cached, and the same seed gives the tokens that one request would."""


class Aborted(Exception):
    """The server gave up on a request, and answered with part of an output."""


@dataclass(eq=False)
class WantedSample:
    """A sample that has not arrived yet. The least is the first to be sent."""

    request: Request
    index: int
    seed: int
    """Kept over retries. Drawing again would favour short samples, which are the ones a fault misses."""
    priority: int
    order: int
    failures: int = 0

    def __lt__(self, other: "WantedSample") -> bool:
        return (-self.priority, self.order) < (-other.priority, other.order)


class Generator:
    """Lives on the background loop. `config` is the model's, as the servers have it."""

    def __init__(self, fleet: Fleet, end_ids: list[int], decoding: Decoding, config: dict[str, Any]) -> None:
        self.fleet = fleet
        self.end_ids = end_ids
        self.decoding = decoding
        self.config = config
        self.counts: Counter[str] = Counter()

    async def sample(self, server: Server, wanted: WantedSample) -> Sample:
        request = wanted.request
        tokens: list[int] = []
        log_probs: list[float] = []
        routes: list[np.ndarray] = []
        ended = False
        while not ended and len(tokens) < request.max_tokens:
            before = len(tokens)
            length = request.max_tokens - before
            if self.decoding.stop:
                length = min(length, max(FIRST_PIECE, before), LONGEST_PIECE)
            reply = await server.call(
                self.fleet.session, "generate", self._body(wanted, tokens, length), None
            )
            ended = self._has_ended(server, reply, length)
            self._count(reply, request, before)
            tokens += reply["output_ids"]
            if request.log_probs:
                log_probs += reply["meta_info"]["output_token_logprobs"]
            if request.log_probs and self.decoding.routes:
                read = len(reply["output_ids"]) if before else len(request.ids) + len(tokens) - 1
                routes.append(self._routes(server, reply, read))
            if stop_length := self._stop_length(request, tokens, before):
                tokens = tokens[:stop_length]
                log_probs = log_probs[:stop_length]
                ended = True
        sample = Sample(request, wanted.index, tokens, not ended, log_probs if request.log_probs else None)
        if routes:
            sample.routes = np.concatenate(routes)[: len(request.ids) + len(tokens) - 1]
        return sample

    def take_metrics(self) -> dict[str, float]:
        counts = self.counts
        metrics = {"tokens_per_pass": counts["decoded"] / counts["passes"] if counts["passes"] else 1.0}
        if counts["prefill"]:
            metrics["radix_hit_rate"] = counts["cached"] / counts["prefill"]
        counts.clear()
        return metrics

    def _body(self, wanted: WantedSample, tokens: list[int], length: int) -> dict[str, Any]:
        """Asks for `length` more tokens after those that the sample has."""
        request = wanted.request
        parameters = {
            "max_new_tokens": length,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "top_k": request.sampling.top_k or -1,
            "stop_token_ids": self.end_ids,
            "sampling_seed": wanted.seed,
            # For a server's drafter: whose samples to guess from, and whether it has learned this input already.
            "custom_params": {"question": request.root.seed % 2**63, "seen": bool(request.parent or tokens)},
        }
        body: dict[str, Any] = {
            "input_ids": request.ids + tokens,
            "sampling_params": parameters,
            "return_logprob": request.log_probs,
            # A later piece goes before everything, while the earlier ones are still cached.
            "priority": self.fleet.context + 1 if tokens else wanted.priority,
        }
        if request.log_probs and self.decoding.routes:
            body["return_routed_experts"] = True
            body["routed_experts_start_len"] = len(request.ids) + len(tokens) - 1 if tokens else 0
        return body

    def _routes(self, server: Server, reply: dict[str, Any], tokens: int) -> np.ndarray:
        """The routes of the `tokens` tokens that a reply must cover. A server keeps those of cached KV with it."""
        per_token = self.config["num_experts_per_tok"]
        shape = (tokens, self.config["num_hidden_layers"], per_token)
        numbers = np.frombuffer(b64decode(reply["meta_info"].get("routed_experts") or ""), np.int32)
        if numbers.size != np.prod(shape):
            raise RunError(f"{server} returned {numbers.size} routed experts, where {shape} were due")
        routes = numbers.reshape(shape)
        # A kernel that chooses experts inside itself leaves SGLang's record at zero.
        if per_token > 1 and (routes[..., 0] == routes[..., 1]).any():
            raise RunError(
                f"{server} did not record its routed experts: add --moe-runner-backend=triton to its flags"
            )
        return routes.astype(route_type(self.config["num_experts"]))

    def _has_ended(self, server: Server, reply: dict[str, Any], length: int) -> bool:
        """True after an end token and False after `length` tokens. Any other reply raises."""
        meta = reply["meta_info"]
        finish = meta["finish_reason"]
        if finish["type"] == "abort":
            raise Aborted
        if meta["weight_version"] != server.version:
            raise ServerFault(f"it sampled from weights {meta['weight_version']!r}, not {server.version!r}")
        # The last token would not tell: after a NaN, SGLang puts an end token there.
        if finish.get("matched") in self.end_ids:
            return True
        if finish["type"] != "length" or len(reply["output_ids"]) != length:
            raise RunError(f"{server} ended a sample at neither an end token nor the cap: {finish}")
        return False

    def _stop_length(self, request: Request, tokens: list[int], before: int) -> int | None:
        """How many `tokens` it takes to complete a stop string, if any do. The first `before` do not."""
        decoding = self.decoding
        if not decoding.stop:
            return None
        assert decoding.decode
        # A stop string may begin in earlier tokens, or in a continuation's prefix. A token holds at least a byte.
        reach = 1 + max(len(stop.encode()) for stop in decoding.stop)
        response = (request.prefix[-reach:] + tokens[:before])[-reach:]
        text = decoding.decode(response + tokens[before:])
        if any(stop in text for stop in decoding.stop):  # one decoding settles it for most pieces
            for length, token in enumerate(tokens[before:], before + 1):
                response.append(token)
                if decoding.ends_with_stop(response):
                    return length
        return None

    def _count(self, reply: dict[str, Any], request: Request, before: int) -> None:
        meta = reply["meta_info"]
        decoded = len(reply["output_ids"]) - 1  # the prefill gives the first token
        self.counts.update(decoded=decoded, passes=meta.get("spec_verify_ct", decoded))
        if request.parent and not before:  # the last token is always computed again, for its logits
            self.counts.update(cached=meta["cached_tokens"], prefill=len(request.ids) - 1)
