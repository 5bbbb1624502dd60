"""A whole training run in bfloat16, killed between two checkpoints and resumed. On a GPU it decodes in CUDA graphs.

`toy` is the quickstart's task, which the run must learn. `qwen3` has Qwen3-0.6B's shape and random weights, and is
rewarded by a coin. Either way, the first step after the checkpoint is sampled twice and must come out the same.
"""

import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import measure
import psutil
import torch
from transformers import AutoModelForCausalLM

import pppo_megatron
from pppo_megatron.toy.make import toy_tokenizer
from pppo_megatron.training.folder import RunFolder

Line = dict[str, Any]
LEAST_GAIN = 0.15
"""In validation accuracy, on the toy task."""
SAMPLED = ("reward", "output_tokens", "decoded_tokens", "entropy")


def last_word(question: str, response: str, gold: str) -> float:
    """The toy task's reward on a machine that lacks math-verify, which the built-in one needs."""
    return float(response.partition("Answer:")[2].split()[:1] == [str(gold)])


def coin(question: str, response: str, gold: str) -> float:
    return float(zlib.crc32(response.encode()) % 2)


def toy_settings() -> dict[str, Any]:
    """The task and its model are the quickstart's, in `runs/toy-task`."""
    return {
        "grading.verifier": None if find_spec("math_verify") else f"{__file__}:last_word",
        "rollout.drafts": 3 if measure.GPU else 0,
    }


def qwen3_settings(folder: Path, shrink: int) -> dict[str, Any]:
    """Writes the model and its questions."""
    config = measure.qwen3("0.6B", shrink)
    tokenizer = toy_tokenizer()
    config.eos_token_id = tokenizer.eos_token_id
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), min(config.vocab_size, 20_000))])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    questions = [" ".join(str(7 ** (100 + number))) for number in range(16)]  # about 90 tokens each
    lines = [f'{{"question": "{question}", "answer": "0"}}\n' for question in questions]
    (folder / "problems.jsonl").write_text("".join(lines))
    return {
        "toy_task": None,
        "model.path": str(folder / "model"),
        "data.train": str(folder / "problems.jsonl"),
        "grading.verifier": f"{__file__}:coin",
        "grading.grade_unfinished": True,
        "steps": 4,
        "checkpoint.every": 2,
        "checkpoint.keep": 1,
        "validation.size": 0,
        "optimizer.lr": 1e-6,
        "rollout.questions_per_step": 2,
        "rollout.max_response_tokens": 1024 // shrink,
    }


def kill_after(step: int, settings: dict[str, Any]) -> dict[int, Line]:
    """Start the run, and kill all its processes once it has logged `step`. Returns its lines by step."""
    folder = RunFolder(settings["output_dir"])
    with ThreadPoolExecutor() as threads:
        running = threads.submit(pppo_megatron.train, "quickstart", settings)
        while not running.done() and step not in logged(folder):
            time.sleep(0.02)
        if running.done():
            running.result()
            raise SystemExit("the run ended before it could be killed")
        for process in psutil.Process().children(recursive=True):
            process.kill()
    return logged(folder)


def logged(folder: RunFolder) -> dict[int, Line]:
    if not (folder.path / "metrics.jsonl").exists():
        return {}
    return {line["step"]: line for line in folder.read_metrics()}


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument("task", choices=["toy", "qwen3"])
    parser.add_argument("--shrink", type=int, default=1, help="divide Qwen3's sizes and lengths by this")
    parser.add_argument("--kv-gib", type=float, help="a smaller KV pool, for a GPU that others use too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pppo-whole-run-") as scratch:
        folder = Path(scratch)
        settings = toy_settings() if options.task == "toy" else qwen3_settings(folder, options.shrink)
        settings["output_dir"] = str(folder / "run")
        settings |= {"model.dtype": "bfloat16", "parallel.data": 1, "logging.tensorboard": False}
        settings["rollout.embedded.kv_gib"] = options.kv_gib
        repeated = 21 if options.task == "toy" else 3
        before = kill_after(repeated, settings)[repeated]
        result = pppo_megatron.train("quickstart", settings)
        AutoModelForCausalLM.from_pretrained(result.model_dir)
    steps = [line for line in result.metrics if line["step"]]
    after = steps[repeated - 1]
    accuracies = [line["validation_accuracy"] for line in result.metrics if "validation_accuracy" in line]

    checks = {
        "every step is logged once": [line["step"] for line in steps] == list(range(1, len(steps) + 1)),
        f"step {repeated} ran again": after["step_seconds"] != before["step_seconds"],
        "and sampled the same": all(after[name] == before[name] for name in SAMPLED),
        "the last step made an update": steps[-1]["updates"] == 1,
    }
    if options.task == "toy":
        learnt = f"accuracy rose from {accuracies[0]:.1%} to {accuracies[-1]:.1%}"
        checks[learnt] = accuracies[-1] - accuracies[0] >= LEAST_GAIN
        if measure.GPU:  # a run that falls back to stock decoding gains exactly one
            checks["drafts were accepted"] = steps[-1]["tokens_per_pass"] > 1
    measure.header("check", "result")
    for name, passed in checks.items():
        measure.row(name, "pass" if passed else "FAIL")
    names = (
        "step_seconds",
        "sample_seconds",
        "train_seconds",
        "sync_seconds",
        "decoded_tokens",
        "log_prob_gap",
    )
    measure.verdict(None, **{name: median(line.get(name, 0) for line in steps) for name in names})
    if not all(checks.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
