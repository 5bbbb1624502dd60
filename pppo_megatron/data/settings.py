"""Where the problems come from and how they are put to the model."""

from typing import Any

from pydantic import Field

from pppo_megatron.data.problem import AnswerType
from pppo_megatron.section import Section


class FormatSettings(Section):
    split: str | None = None
    """The Hub set's split. By default `train`, or the only one there is."""
    config: str | None = None
    """The Hub set's configuration, where it has several."""
    question_column: str | None = None
    """The column of questions, if it has no usual name. `a.b` is the field `b` inside `a`."""
    answer_column: str | None = None
    """The column of gold answers, if it has no usual name."""
    answer_type: AnswerType = "math"
    """`choice` if the golds are the letters of choices. Sets with GPQA's columns are always `choice`."""
    instruction: str = r"Please reason step by step, and put your final answer within \boxed{}."
    """Follows each question, in training and evaluation. Empty: questions stay as they are written."""
    thinking: bool = True
    """Passed to the chat template as `enable_thinking`."""
    max_prompt_tokens: int = Field(default=2048, gt=0)
    """Longer prompts are dropped and counted, never cut."""

    @property
    def wording(self) -> dict[str, Any]:
        """The settings that belong to the model rather than to one set."""
        return {"instruction": self.instruction, "thinking": self.thinking}


class DataSettings(FormatSettings):
    train: str = Field(min_length=1)
    """A Hub id (`owner/name`), or a local parquet, JSONL, JSON, CSV or TSV file."""
