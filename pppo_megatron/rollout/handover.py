"""Giving an engine new weights, and checking its fast decoding against the trainer."""

from collections.abc import Callable

from pppo_megatron.rollout.engine import Engine, NamedTensors, Request, Sample, Sampling


def hand_over(
    engine: Engine, weights: NamedTensors, version: int = 0, make_room: Callable[[], None] = lambda: None
) -> None:
    """Load `weights` into a sleeping engine, and wake it. All ranks call this together.

    Args:
        version: The step whose weights these are. A sample from any other version is refused.
        make_room: Frees the device for the engine's KV, once the weights have been read from it.
    """
    engine.load_weights(weights, version)
    make_room()
    engine.wake()


def sample_family(
    engine: Engine, prompt: list[int], tokens: int, sampling: Sampling, width: int = 2
) -> list[Sample]:
    """`width` outputs of up to `tokens` tokens, and `width` continuations of each one's first half, with log-probs."""
    samples: list[Sample] = []
    engine.submit(Request(prompt, width, tokens, 0, sampling, log_probs=True, keep=True))
    while len(samples) < width + width**2:
        for sample in engine.poll():
            samples.append(sample)
            if sample.request.keep:
                half = sample.tokens[: len(sample.tokens) // 2]
                room = tokens - len(half)
                seed = 1 + sample.index
                engine.submit(
                    Request(prompt + half, width, room, seed, sampling, log_probs=True, parent=sample)
                )
                engine.release(sample)
    return samples
