"""A question's prefixes beside the grades of their continuations."""

import json
from html import escape
from itertools import batched

from tokenizers import Tokenizer

from pppo_megatron.report.runs import Arm

QUESTIONS = 3


def prefix_viewer(arm: Arm) -> str:
    """HTML for the questions whose rewards differ most at the last step of the arm's first run."""
    run = arm.runs[0]
    folder, step = run.folder, run.steps[-1]["step"]
    rollouts = folder.rollouts_of(step)
    saved = [*folder.path.glob("hf*/tokenizer.json"), *folder.checkpoints.glob("step-*/tokenizer.json")]
    if not (getattr(run.config.algorithm, "continuations", 0) and saved and rollouts.exists()):
        return ""
    tokenizer = Tokenizer.from_file(str(saved[0]))

    def text(ids: list[int]) -> str:
        return f"<pre>\n{escape(tokenizer.decode(ids, skip_special_tokens=False))}</pre>"

    def marks(samples: list[dict]) -> str:
        return "".join(
            "<b class=right>●</b>" if sample["correct"] else "<b class=wrong>○</b>" for sample in samples
        )

    groups = list(batched(map(json.loads, rollouts.read_bytes().splitlines()), run.config.algorithm.outputs))
    groups.sort(key=lambda group: min(r["reward"] for r in group) - max(r["reward"] for r in group))
    page = f"<h2>Prefixes of {escape(arm.method)} at step {step}</h2><p class=note>{escape(str(folder.path))}</p>"
    for number, group in enumerate(groups[:QUESTIONS]):
        rows = "".join(
            f"<tr><td class=prefix>{text(r['output_ids'][: r['prefix_length']])}<td>{marks([r])}"
            f"<td>{marks(r['continuations'])}<td>{r['reward']:g}<td>{r['advantage']:+.2f}"
            for r in sorted(group, key=lambda record: -record["reward"])
        )
        page += (
            f"<details{' open' * (number == 0)}><summary>Question {escape(group[0]['question_id'])}</summary>"
            f"{text(group[0]['prompt_ids'])}<table><tr><th>Prefix<th>Own output<th>Continuations (● right)"
            f"<th>Reward<th>Advantage{rows}</table></details>"
        )
    return page
