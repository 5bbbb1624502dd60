"""Writes the toy task's problems, and a tiny Qwen3 warm-started on demonstrations of other problems."""

import json
import logging
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from pppo_megatron.model.description import for_transformers_4, read_description, write_description
from pppo_megatron.model.hf_files import write_weights
from pppo_megatron.toy import task as planted

log = logging.getLogger(__name__)

SEED = 0
PROBLEMS = 5000
WARM_STEPS = 2000
BATCH = 64
END = "<end>"
UNKNOWN = "<unknown>"
VOCABULARY = {word: number for number, word in enumerate([*planted.WORDS, END, UNKNOWN])}


def make_toy_task(folder: Path, task: Any = planted) -> None:
    """Write `problems.jsonl` and `model/` into the folder, unless they are there.

    The model comes last and appears at once, so that it marks the folder as complete. Another `task` needs the
    same four functions as `toy/task.py`, the same words, and questions of one length.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (folder / "model").exists():
            return
        log.info("making the toy task and its model in %s", folder)
        rng = random.Random(SEED)
        problems = dict.fromkeys(task.draw_digits(rng) for _ in range(PROBLEMS))
        rows = (
            {"question": task.question(digits), "answer": str(task.answer(digits))} for digits in problems
        )
        (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        torch.manual_seed(SEED)
        model = AutoModelForCausalLM.from_config(toy_config())
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # at this size, threads mostly wait for each other
        _warm_start(model, task, set(problems), rng, WARM_STEPS)
        torch.set_num_threads(threads)
        _save(model, folder / "model")


def _save(model: Any, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / folder.name
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(draft)
        toy_tokenizer().save_pretrained(draft)
        write_description(draft, for_transformers_4(read_description(draft, tied=True)))
        write_weights(draft, ((name, weight.detach()) for name, weight in model.named_parameters()))
        draft.rename(folder)


def toy_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each of the task's words."""
    words = Tokenizer(models.WordLevel(VOCABULARY, unk_token=UNKNOWN))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END, unk_token=UNKNOWN)


def toy_config() -> Any:
    """A Qwen3 of 100,000 parameters."""
    return AutoConfig.for_model(
        "qwen3",
        vocab_size=len(VOCABULARY),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        eos_token_id=VOCABULARY[END],
    )


def _ids(text: str) -> torch.Tensor:
    return torch.tensor([VOCABULARY[word] for word in text.split()])


def _warm_start(model: Any, task: Any, unseen: set[planted.Digits], rng: random.Random, steps: int) -> None:
    """Supervised training on demonstrations of problems that are not in `unseen`."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min((s + 1) / 50, 1, 3 * (1 - s / steps)))
    for _ in trange(steps, desc="warm start", leave=False, disable=None):
        drawn = [task.draw_digits(rng) for _ in range(BATCH)]
        batch = [digits for digits in drawn if digits not in unseen]
        texts = [f"{task.question(digits)} {task.demonstration(digits, rng)} {END}" for digits in batch]
        ids = pad_sequence(
            [_ids(text) for text in texts], batch_first=True, padding_value=VOCABULARY[UNKNOWN]
        )
        asked = len(task.question(batch[0]).split())
        logits = model(ids[:, :-1], use_cache=False).logits[:, asked - 1 :]
        F.cross_entropy(logits.mT, ids[:, asked:], ignore_index=VOCABULARY[UNKNOWN]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rate.step()
