"""Where the problems come from and how they are put to the model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from pppo_megatron.data.problem import AnswerType
from pppo_megatron.section import Section

_JINJA = re.compile(r"\{\{|\{%")


def _sources(value: Any) -> str | tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError("give a file, a folder, a glob or a Hub id, or a list of them")
    return value if isinstance(value, str) else tuple(value)


def _read_jinja(file: str) -> str:
    try:
        text = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"neither a Jinja template nor a file that can be read ({error})") from None
    if file.endswith(".json") or not _JINJA.search(text):
        raise ValueError("the file must hold a Jinja template and nothing else")
    return text


Sources = Annotated[str | tuple[str, ...], BeforeValidator(_sources)]
"""The type of a setting that names one problem set or several."""


class FormatSettings(Section):
    """How any problem set is read and worded: the `data` section of `pppo eval`."""

    split: str | None = None
    """The split of a Hub set or a folder. By default `train`, or the only one there is."""
    config: str | None = None
    """The Hub set's configuration, where it has several."""
    question_column: str | None = None
    """The column of questions, if it has no usual name. `a.b` is the field `b` inside `a`."""
    template: str | None = Field(default=None, min_length=1)
    """The question, made from columns, as in `"{Body} {Question}"`. LaTeX's braces need no escape."""
    answer_column: str | None = None
    """The column of gold answers, if it has no usual name."""
    answer_type: AnswerType = "math"
    """`choice` if the golds are letters. A question whose options have their own columns is always `choice`."""
    gold: Literal["cell", "answer"] = "cell"
    """What your verifier gets as `gold`: the untouched cell, or the answer in it (such as what follows `####`)."""
    decimal_comma: bool | None = None
    """Whether the gold `1,5` is 1.5. By default it is in a CSV file divided by semicolons, and nowhere else."""
    as_written: bool = False
    """Use no column beside the question's and the gold's, repair no cell, and take no gold for a placeholder."""
    system: str | None = None
    """A system message for every prompt, in place of the set's own. Empty: there is none."""
    system_role: bool = True
    """`false` puts a system message before the user's text, for a chat template that has no such role."""
    instruction: str = r"Please reason step by step, and put your final answer within \boxed{}."
    """Follows each question, in training and evaluation. Empty: questions stay as they are written."""
    chat_template: str | None = None
    """A Jinja chat template, or a file that holds one, in place of the tokenizer's. For base models."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Texts that end a response, as the model's end token does. For base models."""
    thinking: bool = True
    """Passed to the chat template as `enable_thinking`."""
    max_prompt_tokens: int = Field(default=2048, gt=0)
    """Longer prompts are dropped and counted, never cut."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_text_or_several(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @field_validator("chat_template")
    @classmethod
    def _text_in_place_of_a_file(cls, template: str | None) -> str | None:
        """So that a run's settings hold all that shaped its prompts."""
        return template if template is None or _JINJA.search(template) else _read_jinja(template)

    @property
    def wording(self) -> dict[str, Any]:
        """The settings that belong to the model rather than to one set, as JSON values."""
        names = {"system", "system_role", "instruction", "chat_template", "stop", "thinking"}
        return self.model_dump(mode="json", include=names)


class DataSettings(FormatSettings):
    """The `data` section of a recipe."""

    train: Sources
    """A Hub id (`owner/name`), a file, a folder or a glob, or a list of them."""
    drop_benchmarks: Literal["all", "evaluated", "none"] = "all"
    """Kept out of training: the paper's four maths benchmarks and `evaluation.benchmarks`, only the latter, or none."""

    @property
    def sources(self) -> tuple[str, ...]:
        """The sets that `train` names."""
        return (self.train,) if isinstance(self.train, str) else self.train

    @property
    def name(self) -> str:
        """The sets, for a message."""
        return ", ".join(self.sources)

    def for_sources(self, sources: str | Sequence[str], split: str | None = None) -> Self:
        """These settings for other sets, such as a validation file. `split` and `config` do not carry over."""
        train = sources if isinstance(sources, str) else tuple(sources)
        return self.model_copy(update={"train": train, "split": split, "config": None})


def as_in_format_1(settings: DataSettings) -> DataSettings:
    """The settings under which a run of folder format 1 gets the very prompts and golds that it began with."""
    return settings.model_copy(
        update={"as_written": True, "gold": "answer", "system_role": False, "drop_benchmarks": "evaluated"}
    )
