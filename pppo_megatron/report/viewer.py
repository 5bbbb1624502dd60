"""Which of a run's samples the report's page shows."""

import logging
from dataclasses import dataclass, replace

from pppo_megatron.errors import InputError
from pppo_megatron.report.runs import PastRun
from pppo_megatron.report.samples import ShownQuestion, read_samples

log = logging.getLogger(__name__)

QUESTIONS = 3
OUTPUTS = 8


@dataclass(frozen=True)
class Viewer:
    name: str
    step: int
    questions: list[ShownQuestion]


def viewer(run: PastRun) -> Viewer | None:
    """The questions whose rewards differ most at the run's last step, each with its best and worst outputs."""
    if not run.folder.sampled_steps():
        return None
    try:
        step, questions = read_samples(run.folder, None)
    except InputError as error:
        log.warning("its samples are left out: %s", error)
        return None
    readable = []
    for question in questions:
        outputs = sorted((o for o in question.outputs if o.prefix is not None), key=lambda o: -o.reward)
        if len(outputs) > OUTPUTS:
            outputs = outputs[: OUTPUTS // 2] + outputs[-OUTPUTS // 2 :]
        if outputs:
            readable.append(replace(question, outputs=outputs))
    readable.sort(key=lambda question: question.outputs[-1].reward - question.outputs[0].reward)
    return Viewer(run.name, step, readable[:QUESTIONS])
