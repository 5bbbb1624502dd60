"""From a row's cells to the messages that the model is asked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pppo_megatron.data.cells import as_chat, as_text, is_chat, squeezed
from pppo_megatron.data.choices import Options
from pppo_megatron.data.columns import DIALOGUES, Layout, plain_name
from pppo_megatron.data.golds import as_shown
from pppo_megatron.data.problem import Message
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.template import Template
from pppo_megatron.errors import InputError


@dataclass(frozen=True, slots=True)
class Question:
    """A question as its set words it."""

    earlier: list[Message]
    text: str
    cells: tuple[str, ...] = ()
    """Where a template made the text: its cells together, and the longest of them."""


def read_question(cells: Mapping[str, Any], layout: Layout, options: Options | None) -> Question:
    if layout.template:
        question = _from_template(cells, layout.template, layout.options, options)
    else:
        assert layout.question
        earlier, text = _split_chat(cells[layout.question], layout.question)
        for column in reversed(layout.contexts):
            text = _after_context(text, cells[column], column)
        question = Question(earlier, text)

    system = as_text(cells[layout.system]) if layout.system else ""
    if system and all(message.role != "system" for message in question.earlier):
        question.earlier.insert(0, Message("system", system))
    return question


def _from_template(
    cells: Mapping[str, Any], template: Template, option_columns: list[str], options: Options | None
) -> Question:
    earlier: list[Message] = []
    texts = {}
    for column in template.columns:
        if is_chat(cells[column]):
            earlier, texts[column] = _split_chat(cells[column], column)
        elif options and column in option_columns:
            texts[column] = options.listing
        else:
            texts[column] = as_shown(cells[column])
    if not any(texts.values()):
        return Question([], "")
    return Question(earlier, template.fill(texts), (" ".join(texts.values()), max(texts.values(), key=len)))


def _split_chat(cell: Any, column: str) -> tuple[list[Message], str]:
    """The messages before the last user message, and its text."""
    chat = as_chat(cell)
    if chat[-1].role == "assistant" and plain_name(column) in DIALOGUES:
        chat.pop()  # the worked answer
    if not chat or chat[-1].role != "user":
        raise InputError(f"the chat in {column!r} must end with a user message, for the model to answer.")
    earlier = [message for message in chat[:-1] if message.content or message.role != "system"]
    return earlier, chat[-1].content


def _after_context(question: str, cell: Any, column: str) -> str:
    try:
        context = "\n".join(map(as_text, cell)) if isinstance(cell, list) else as_text(cell)
    except InputError as error:
        raise InputError(f"{error} Say how {column!r} belongs in the question with data.template.") from None
    if not question or squeezed(context) in squeezed(question):
        return question
    if squeezed(context).endswith(squeezed(question)):
        return context
    return f"{context}\n{question}"


def with_system_settings(chat: list[Message], settings: DataSettings) -> list[Message]:
    """The chat under `data.system` and `data.system_role`."""
    if settings.system is not None:
        chat = [message for message in chat if message.role != "system"]
    if settings.system:
        chat = [Message("system", settings.system), *chat]
    if not settings.system_role and chat[0].role == "system":
        system, first, *rest = chat
        chat = [Message(first.role, f"{system.content}\n\n{first.content}"), *rest]
    return chat
