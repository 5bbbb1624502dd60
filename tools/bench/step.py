"""Whole steps with every row trained: our PPPO against PPPO on `transformers`, and our GRPO against TRL's.

A case is STYLE-CAP-QUESTIONS. `reasoning` and `brief` run SmolLM2-135M. Asked to reason, it runs most samples into
the cap, which is the best case for a fixed batch; asked to be brief, its samples end at very different lengths.
`qwen3` runs random weights of a Qwen3's shape, whose samples nearly all reach the cap.

Both sides get the same model, questions, type, threads, grader and fused AdamW, and take their steps in turn.
Loading is not timed. TRL comes with the `bench` extra.
"""

import argparse
import importlib.util
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median
from typing import Any

import measure
import step_peers
import torch
from step_peers import Bench, Timing
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from pppo_megatron import loop
from pppo_megatron.config import load_config
from pppo_megatron.console import start_logging
from pppo_megatron.data.problem import Prompt
from pppo_megatron.data.settings import FormatSettings
from pppo_megatron.run import Run
from pppo_megatron.world import emulates_bfloat16, joined_world, local_device

CASES = ["brief-64-1", "reasoning-160-1", "reasoning-384-1"]
METHODS = Path(__file__).with_name("every_row.py")
GRPO_OUTPUTS = 16
PROBLEMS = {
    "A bakery makes 14 trays of rolls each morning, with 12 rolls on a tray. It sells three quarters of them before "
    "noon, and gives 10 of the rest to a shelter. How many rolls are left for the afternoon?": 32,
    "Nadia saves $15 a week for 8 weeks. She then buys a helmet for $38 and two lights that cost $11 each. Her "
    "brother gives her half as much as she has left. How many dollars does she have now?": 90,
    "A bus leaves the depot with 9 passengers. At the first stop twice that many get on and 4 get off. At the "
    "second stop 7 get off and 3 get on. How many passengers are on the bus after the second stop?": 19,
}
"""Word problems of GSM8K's length, so that the script needs no file."""


def write_problems(folder: Path, problems: dict[str, int]) -> str:
    rows = [{"question": question, "answer": str(answer)} for question, answer in problems.items()]
    (folder / "problems.json").write_text(json.dumps(rows))
    return str(folder / "problems.json")


def write_random_model(folder: Path, arguments: argparse.Namespace, questions: int) -> dict[str, Any]:
    """A model of a Qwen3's shape and questions for it. Returns the settings that name them."""
    hf = measure.qwen3(arguments.size, arguments.shrink)
    with local_device():
        AutoModelForCausalLM.from_config(hf, dtype=torch.bfloat16).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(hf.vocab_size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    tokenizer.save_pretrained(folder / "model")
    problems = {f"w{1 + n} " * (measure.PROMPT // arguments.shrink): 1 for n in range(questions)}
    return {
        "model.path": str(folder / "model"),
        "data.train": write_problems(folder, problems),
        "data.instruction": "",
        "grading.verifier": f"{METHODS}:no_reward",
    }


def start_run(arguments: argparse.Namespace, case: str, method: dict[str, Any], stack: ExitStack) -> Run:
    """A run with the paper's settings, but for a rate of 0, which keeps both sides sampling the same model."""
    style, cap, questions = case.split("-")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    settings = {
        "output_dir": str(folder / "run"),
        "model.dtype": arguments.dtype,
        "rollout.max_response_tokens": int(cap),
        "rollout.questions_per_step": int(questions),
        "optimizer.lr": 0,
        "validation.size": 0,
        "logging.tensorboard": False,
    }
    if style == "qwen3":
        settings |= write_random_model(folder, arguments, int(questions))
    else:
        settings |= {
            "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data.train": arguments.data or write_problems(folder, PROBLEMS),
            "data.instruction": {
                "reasoning": FormatSettings().instruction,
                "brief": "Answer in one short sentence.",
            }[style],
        }
    (folder / "recipe.yaml").write_text(json.dumps(settings | method))
    return Run(
        load_config(folder / "recipe.yaml", arguments.overrides), stack.enter_context(joined_world()), stack
    )


def our_step(run: Run) -> tuple[list[Prompt], Timing]:
    """One step of the training loop, and the questions that it drew."""

    def step() -> tuple[list, dict[str, Any]]:
        groups = loop.score(run, loop.sample(run)[0])
        figures = loop.update(run, groups)
        loop.sync(run)
        return groups, figures

    run.progress.step += 1
    seconds, (groups, figures) = measure.timed(step)
    outputs = [output for group in groups for output in group.outputs]
    if figures["trained_tokens"] != sum(output.prefix_length for output in outputs):
        raise SystemExit("our step left rows out, so the two sides did unequal work")
    samples = sum(1 + len(output.continuations) for output in outputs)
    decoded = sum(output.decoded_tokens for output in outputs)
    return [group.prompt for group in groups], Timing(seconds, samples, decoded, figures["trained_tokens"])


def compare(arguments: argparse.Namespace, case: str, peer: str) -> float:
    """Print both sides' rows, and return the median over the steps of the peer's seconds over ours."""
    method: dict[str, Any] = {"algorithm.name": f"{METHODS}:PPPOOnEveryRow"}
    if peer == "TRL":
        method = {
            "algorithm.name": f"{METHODS}:GRPOOnEveryRow",
            "algorithm.outputs": GRPO_OUTPUTS,
            "algorithm.kl": 0,
        }
    ours: list[Timing] = []
    with ExitStack() as stack:
        run = start_run(arguments, case, method, stack)

        def our_turn() -> list[Prompt]:
            prompts, timing = our_step(run)
            ours.append(timing)
            if measure.GPU:  # the peer needs the KV pool's memory
                run.policy.to_trainer()
            return prompts

        bench = Bench(run, arguments.repeats, our_turn)
        # This starts a grading process, which neither side should wait for.
        bench.grade(run.inputs.train[0], [[*run.source.tokenizer.encode("1 + 1"), run.source.end_ids[0]]])
        torch.manual_seed(run.config.seed)
        theirs = step_peers.PEERS[peer](bench)

    if [timing.samples for timing in ours] != [timing.samples for timing in theirs]:
        raise SystemExit(f"they drew different numbers of samples: {ours} and {theirs}")
    if not 0.8 < sum(timing.tokens for timing in ours) / sum(timing.tokens for timing in theirs) < 1.25:
        raise SystemExit(f"they decoded too unequal numbers of tokens to compare: {ours} and {theirs}")
    ratios = [their.seconds / our.seconds for our, their in zip(ours, theirs, strict=True)]
    spread = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    for name, timings, ratio in (("ours", ours, ""), (peer, theirs, spread)):
        seconds, *counts = zip(*timings, strict=True)
        cells = [f"{median(seconds):.1f}", *(f"{fmean(values):.0f}" for values in counts), ratio]
        measure.row(case, "GRPO" if peer == "TRL" else "PPPO", name, *cells)
    return median(ratios)


def main() -> None:
    parser = measure.parser(__doc__, "1.7B", workload=False)
    parser.add_argument("--data", help="a problem set, in place of three built-in questions")
    parser.add_argument("--cases", nargs="*", default=["qwen3-512-1"] if measure.GPU else CASES)
    parser.add_argument("--trl", nargs="*", help="the cases in which TRL runs; by default the first two")
    parser.add_argument("--repeats", type=int, default=3, help="steps that each side takes in a case")
    # Emulated bfloat16 would slow only the peers, as our side then multiplies in float32.
    fastest = "float32" if emulates_bfloat16(local_device()) else "bfloat16"
    parser.add_argument(
        "--dtype", default=fastest, choices=["bfloat16", "float32"], help="of both sides (%(default)s here)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to our settings")
    arguments = parser.parse_args()
    start_logging()
    trl_cases = arguments.cases[:2] if arguments.trl is None else arguments.trl
    left_out = []
    if not importlib.util.find_spec("trl"):
        left_out.append("TRL")
        trl_cases = []

    measure.header(
        "case", "method", "system", "seconds", "samples", "decoded tokens", "trained tokens", "over ours"
    )
    ratios = []
    for case in arguments.cases:
        ratios.append(compare(arguments, case, "transformers"))
        if case.startswith("qwen3"):
            ratios.append(compare(arguments, case, "continuous batching"))
    trl_ratios = [compare(arguments, case, "TRL") for case in trl_cases]
    measure.verdict(min(ratios, default=None), trl_ratio=min(trl_ratios, default=None), left_out=left_out)


if __name__ == "__main__":
    main()
