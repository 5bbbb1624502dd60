"""What the sampler asks of an inference engine. Token ids go in and come out; text never does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from pppo_megatron.errors import RunError

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Decoding:
    """How an engine decodes every request of a run."""

    drafts: int | None = 0
    """Drafted tokens that a pass checks for each row. With None, as many as pay on the device."""
    kv_dtype: Literal["auto", "fp8"] = "auto"
    stop: tuple[str, ...] = ()
    """A sample also ends, and is not truncated, with the token that completes one of these texts."""
    decode: Callable[[list[int]], str] | None = None
    """From token ids to text. Needed only for `stop`."""
    routes: bool = False
    """The model is an MoE, and a sample that has log-probs also has its routes."""

    def ends_with_stop(self, tokens: list[int], start: int = 0) -> bool:
        """Whether the response `tokens[start:]` completes a stop string with its last token, if none did before.

        A continuation's response includes its prefix, but never the prompt.
        """
        if not self.stop:
            return False
        assert self.decode
        # A token holds at least a byte. One more, as some tokenizers drop the space that begins a text.
        window = 1 + max(len(stop.encode()) for stop in self.stop)
        text = self.decode(tokens[max(start, len(tokens) - window) :])
        return any(stop in text for stop in self.stop)


STOCK = Decoding()
"""One token a pass, from KV in the model's own type."""


@dataclass(frozen=True, eq=False)
class Request:
    """`n` independent samples that follow `ids`. Requests compare and hash by identity."""

    ids: list[int]
    n: int
    max_tokens: int
    seed: int
    sampling: Sampling = Sampling()
    log_probs: bool = False
    keep: bool = False
    """Each sample will be a parent: hold its KV until it is released, or until other work needs the room."""
    parent: "Sample | None" = None
    """A kept, unreleased sample whose prompt + tokens start with `ids`. Its children run first, where it ran."""

    @property
    def root(self) -> "Request":
        """The request for the question's outputs, from which this one descends; itself if it has no parent."""
        return self.parent.request.root if self.parent else self

    @property
    def prefix(self) -> list[int]:
        """A new list of the tokens in `ids` that follow the prompt. Empty unless this is a continuation."""
        return self.ids[len(self.root.ids) :]


@dataclass(eq=False)
class Sample:
    request: Request
    index: int
    """Which of the request's `n` samples this is."""
    tokens: list[int]
    """Includes the end token, or the token that completed a stop string, if one was reached."""
    truncated: bool
    """Cut off by `max_tokens`."""
    log_probs: list[float] | None = None
    """After temperature, before top-p and top-k."""
    routes: np.ndarray | None = None
    """The experts of the request's ids and of all `tokens` but the last: [tokens, layers, experts a token]."""


def route_type(experts: int) -> type:
    """The smallest type that holds the number of any of a layer's experts."""
    return np.uint8 if experts <= 256 else np.int16


def check_request(request: Request, vocabulary: int, context: int) -> None:
    """Refuse unknown ids and a sample that may outgrow the context: either would crash a server or a GPU."""
    ids = request.ids
    if not ids or min(ids) < 0 or max(ids) >= vocabulary:
        raise RunError(f"a prompt is empty, or has an id outside the model's {vocabulary}")
    if len(ids) + request.max_tokens > context:
        raise RunError(f"{len(ids)} + {request.max_tokens} tokens exceed the context of {context}")


class Engine(Protocol):
    """Driven from one thread. Every rank holds one; `sleep`, `load_weights` and `wake` are collective."""

    levers: list[str]
    """The departures from stock decoding that may be used, by name. A run checks them before its first step."""

    def share(self, count: int) -> range:
        """Which of a step's `count` questions this rank samples."""

    def submit(self, request: Request) -> None:
        """Queue a request without waiting."""

    def poll(self) -> list[Sample]:
        """Wait until at least one sample is finished. Each comes exactly once, or `RunError` is raised."""

    def release(self, sample: Sample) -> None:
        """No more children of this kept sample will be submitted."""

    def take_metrics(self) -> dict[str, float]:
        """This rank's figures since the last call, for the step's log line."""

    def sleep(self) -> None:
        """Give the device's memory to the trainer, if the two share a device. Nothing is in flight."""

    def load_weights(self, tensors: NamedTensors, version: int) -> None:
        """Replace every weight and forget all cached KV. Called asleep, and before the first request.

        `tensors` yields whole tensors under the names of a saved Hugging Face checkpoint (no `lm_head` when
        it is tied). Producing them is a collective, so every rank must read the stream to its end.
        """

    def wake(self) -> None:
        """Take back the memory to sample with."""

    def close(self) -> None:
        """Free everything and stop any process. Must not wait for other ranks: they may be dead."""
