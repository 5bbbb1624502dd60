"""The figures of a step's line that come from its samples and from the clock."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from time import perf_counter

from pppo_megatron.types import Group, Output, Response


def rollout_metrics(groups: list[Group], graded: bool) -> dict[str, float]:
    """A step's figures that hold for any method. `graded` is False for a set that no grader can score."""
    outputs = [output for group in groups for output in group.outputs]
    continuations = [continuation for output in outputs for continuation in output.continuations]
    responses: list[Response] = [*outputs, *continuations]
    tokens = sum(len(output.ids) for output in outputs)
    metrics = {
        "reward": fmean(output.reward for output in outputs),
        "truncation_rate": fmean(output.truncated for output in outputs),
        # The mean of −log p over sampled tokens estimates the policy's entropy, with no pass over the logits.
        "entropy": -sum(sum(output.log_probs or ()) for output in outputs) / tokens,
        "output_tokens": tokens,
        "output_length": tokens / len(outputs),
        "prefix_tokens": sum(output.prefix_length for output in outputs),
        "decoded_tokens": sum(output.decoded_tokens for output in outputs),
        "exhausted_answers": sum(response.verdict.exhausted for response in responses),
        "questions": len(groups),
        "kept_questions": sum(group.kept for group in groups),
    }
    if graded:
        metrics["accuracy"] = fmean(output.correct for output in outputs)
        metrics["score"] = fmean(output.score for output in outputs)
        metrics |= cut_off_metrics(outputs)
    # These openings are known to allow a right answer, so a fall here points at the untrained rest.
    if finishes := [c.correct for output in outputs if output.correct for c in output.continuations]:
        metrics["finish_accuracy"] = fmean(finishes)
    figures = defaultdict(list)
    for output in outputs:
        for name, value in output.verdict.figures.items():
            figures[f"verifier/{name}"].append(value)
    return metrics | {name: fmean(values) for name, values in figures.items()}


def cut_off_metrics(outputs: list[Output]) -> dict[str, float]:
    """Where most failures are cut-offs, a gain in accuracy may be only shorter answers. These two tell."""
    metrics = {}
    if failures := [output.truncated for output in outputs if not output.correct]:
        metrics["cut_off_share_of_failures"] = fmean(failures)
    if finished := [output.correct for output in outputs if not output.truncated]:
        metrics["accuracy_when_finished"] = fmean(finished)
    return metrics


class Stopwatch:
    """Seconds by phase: `with stopwatch("sample"): ...`."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._seconds[phase] = self._seconds.get(phase, 0) + perf_counter() - start

    def take(self) -> dict[str, float]:
        """The seconds since the last call."""
        seconds, self._seconds = self._seconds, {}
        return {f"{phase}_seconds": value for phase, value in seconds.items()}
