"""Problems as token ids: the answer instruction, then the chat template."""

import logging
from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING

from pppo_megatron.data.instructions import has_instruction
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

BATCH = 1024


def build_prompts(
    problems: Sequence[Problem], tokenizer: "PreTrainedTokenizerBase", settings: DataSettings
) -> list[Prompt]:
    """A prompt for each problem that fits, in order."""
    templated = bool(tokenizer.chat_template)
    # The tokenizer would read these as the end of a turn or the start of another, not as text.
    controls = tokenizer.all_special_tokens if templated else []
    usable = [problem for problem in problems if not any(token in problem.question for token in controls)]
    prompts = []
    for batch in batched(usable, BATCH):
        texts = [_instructed(problem.question, settings.instruction) for problem in batch]
        if templated:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=True, enable_thinking=settings.thinking
            )
        # A template writes its own start token.
        encoded = tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
        for problem, text, ids in zip(batch, texts, encoded, strict=True):
            if len(ids) <= settings.max_prompt_tokens:
                prompts.append(Prompt(problem, ids, opens_thinking=text.rstrip().endswith("<think>")))

    dropped = {
        "that hold the tokenizer's special tokens": len(problems) - len(usable),
        f"longer than data.max_prompt_tokens={settings.max_prompt_tokens}": len(usable) - len(prompts),
    }
    if report := "; ".join(f"{count} prompts {reason}" for reason, count in dropped.items() if count):
        if not prompts:
            raise InputError(f"{settings.train}: no prompt is left after dropping {report}.")
        log.warning("%s: dropped %s; kept %d", settings.train, report, len(prompts))
    return prompts


def _instructed(question: str, instruction: str) -> str:
    if instruction in question or has_instruction(question):
        return question
    return f"{question}\n\n{instruction}"
