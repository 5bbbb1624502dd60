"""How many tokens a row gains in a pass with the drafter, replaying real samples, and the drafter's CPU time.

A question's samples are dealt into families of nine. The first of each is an output. When it ends, the other eight
continue its prefix, each with its own text from that position on. The drafter sees only tokens that have been
replayed by then, and each sample is replayed once. The peer is decoding without drafts, at one token a pass.

A question's families run either together, as in the embedded engine, or apart, as when a fleet of servers gets one
family each. At most 75 rows run at once, which is what an H100 holds of Qwen3-4B.
"""

import random
import statistics
import time
from collections import deque
from dataclasses import dataclass, field

import measure
import siblings

from pppo_megatron.rollout.drafts import Drafter, Text

FAMILY = 1 + measure.G
ROWS = 75


@dataclass(eq=False)
class Replay:
    text: Text
    source: list[int]
    """The real sample. The text's next token is the one at the same position here."""
    continuations: list[list[int]] = field(default_factory=list)

    def advance(self, drafts: list[int]) -> int:
        """Take tokens up to the first that was not drafted, and return how many."""
        start = len(self.text.tokens)
        coming = self.source[start : start + len(drafts) + 1]
        gained = 1
        while gained < len(coming) and drafts[gained - 1] == coming[gained - 1]:
            gained += 1
        self.text.tokens += coming[:gained]
        return gained

    @property
    def ended(self) -> bool:
        return len(self.text.tokens) == len(self.source)


def outputs(questions: list[list[list[int]]], together: bool) -> list[Replay]:
    """The first sample of each family."""
    replays: list[Replay] = []
    for number, samples in enumerate(questions):
        shuffled = random.Random(number).sample(samples, len(samples))
        for first in range(0, len(shuffled) - FAMILY + 1, FAMILY):
            output, *continuations = shuffled[first : first + FAMILY]
            question = number if together else len(replays)
            replays.append(Replay(Text(question, []), output, continuations))
    if not replays:
        raise SystemExit(f"no question has {FAMILY} samples")
    return replays


def replay(waiting: deque[Replay], eta: float, count: int) -> tuple[float, float, int]:
    """The tokens that a row gains in a pass; the drafter's mean seconds in the fullest passes; their rows."""
    drafter = Drafter()
    running: list[Replay] = []
    tokens = 0
    passes: list[tuple[int, float]] = []
    while waiting or running:
        while waiting and len(running) < ROWS:
            running.append(waiting.popleft())
        start = time.process_time()
        drafts = drafter.draft([row.text for row in running], count).tokens
        drafter.learn([row.text for row in running])  # the engine does this during the pass
        passes.append((len(running), time.process_time() - start))
        for row, guesses in zip(running, drafts.tolist(), strict=True):
            tokens += row.advance(guesses)

        for row in running:
            if row.ended:
                drafter.learn([row.text])
                cut = int(eta * len(row.source))
                sources = [source for source in row.continuations if len(source) > cut]
                waiting.extendleft(Replay(Text(row.text.question, row.source[:cut], cut), s) for s in sources)
        running = [row for row in running if not row.ended]
    fullest = max(rows for rows, _ in passes)
    seconds = statistics.mean(seconds for rows, seconds in passes if rows == fullest)
    return tokens / sum(rows for rows, _ in passes), seconds, fullest


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    siblings.add_argument(parser)
    parser.add_argument("--drafts", type=int, nargs="+", default=[5], help="drafts a pass (%(default)s)")
    arguments = parser.parse_args()
    questions = siblings.read(arguments.siblings)
    gains = []
    times = []
    measure.header("drafts", "a question's families", "η", "tokens a pass", "ms a pass", "at rows")
    for count in arguments.drafts:
        for together in (True, False):
            for eta in (0.15, 0.35):
                gain, seconds, rows = replay(deque(outputs(questions, together)), eta, count)
                gains.append(gain)
                times.append(1000 * seconds)
                placement = "together" if together else "apart"
                measure.row(count, placement, f"{eta:.0%}", f"{gain:.2f}", f"{times[-1]:.2f}", rows)
    measure.verdict(min(gains), best=max(gains), host_ms=max(times))


if __name__ == "__main__":
    main()
