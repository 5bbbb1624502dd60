"""Problems as token ids: the answer instruction, then the chat template."""

import logging
from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING

from pppo_megatron.data.instructions import has_instruction
from pppo_megatron.data.problem import Message, Problem, Prompt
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
    templated = bool(settings.chat_template or tokenizer.chat_template)
    # The tokenizer would read these as the end of a turn or the start of another, not as text.
    controls = tokenizer.all_special_tokens if templated else []
    usable = [problem for problem in problems if not _holds_any(problem, controls)]
    prompts = []
    for batch in batched(usable, BATCH):
        chats = [_chat(problem, settings.instruction) for problem in batch]
        texts = _render(chats, tokenizer, settings) if templated else [_plain_text(chat) for chat in chats]
        # A template writes its own start token.
        encoded = tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
        for problem, text, ids in zip(batch, texts, encoded, strict=True):
            if len(ids) <= settings.max_prompt_tokens:
                prompts.append(Prompt(problem, ids, opens_thinking=text.rstrip().endswith("<think>")))

    dropped = {
        "that hold the tokenizer's special tokens": len(problems) - len(usable),
        f"longer than data.max_prompt_tokens={settings.max_prompt_tokens}": len(usable) - len(prompts),
    }
    report = "; ".join(f"{count} prompts {reason}" for reason, count in dropped.items() if count)
    if report and not prompts:
        raise InputError(f"{settings.name}: no prompt is left after dropping {report}.")
    if report:
        log.warning("%s: dropped %s; kept %d", settings.name, report, len(prompts))
    return prompts


def _holds_any(problem: Problem, tokens: Sequence[str]) -> bool:
    text = "\n".join([*(message.content for message in problem.earlier), problem.question])
    return any(token in text for token in tokens)


def _chat(problem: Problem, instruction: str) -> list[Message]:
    """The instruction follows the question, unless that or a system message already gives one."""
    texts = [message.content for message in problem.earlier if message.role == "system"] + [problem.question]
    if any(instruction in text or has_instruction(text) for text in texts):
        return [*problem.earlier, Message("user", problem.question)]
    return [*problem.earlier, Message("user", f"{problem.question}\n\n{instruction}")]


def _plain_text(chat: list[Message]) -> str:
    return "\n\n".join(message.content for message in chat)


def _render(
    chats: list[list[Message]], tokenizer: "PreTrainedTokenizerBase", settings: DataSettings
) -> list[str]:
    whose = "data.chat_template" if settings.chat_template else "the model's chat template"
    advice = "If it has no system role, set data.system_role=false; or give another as data.chat_template."
    conversations = [list(map(Message._asdict, chat)) for chat in chats]
    try:
        texts = tokenizer.apply_chat_template(
            conversations,
            chat_template=settings.chat_template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=settings.thinking,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{whose} failed on {settings.name}: {error}. {advice}") from error

    # A template that knows no system role, or only one turn, may leave a message out without an error.
    for chat, text in zip(chats, texts, strict=True):
        if len(chat) == 1 and not settings.chat_template:
            continue
        for message in chat:
            if message.role in ("system", "user") and message.content.strip() not in text:
                raise InputError(
                    f"{whose} leaves out the {message.role} message {message.content[:60]!r}. {advice}"
                )
    return texts
