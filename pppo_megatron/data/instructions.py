"""Answer instructions that a problem set has written into its questions."""

import re

_STOCK = (
    # DAPO-Math-17K has the first two around every question, and the third inside a few.
    "Solve the following math problem step by step. The last line of your response should be of the form "
    "Answer: $Answer (without quotes) where $Answer is the answer to the problem.",
    'Remember to put your answer on its own line after "Answer:".',
    "让我们一步一步地思考。请以“Answer: \\boxed{<final_answer>}”的格式输出最终答案。"
    "如果是选择题，请按顺序输出正确的选项，不带任何标点或空格。对于其他类型的问题，请只输出最终答案的数值。",
    # Those of Qwen and of verl's data scripts.
    "Please reason step by step, and put your final answer within \\boxed{}.",
    "Let's think step by step and output the final answer within \\boxed{}.",
    'Let\'s think step by step and output the final answer after "####".',
)

# Only what names a form that the grader reads. A filled box, as in "\boxed{3} = 2", is part of a problem.
_INSTRUCTION = re.compile(
    r"""
      \b(?:answers?|results?|solution|response)\b [^.?\n]{0,80} \\boxed (?:\b(?!\s*\{) | \{\W*\})
    | \\boxed\{\W*\} [^.?\n]{0,40} \b(?:final|your|the)\ answer
    | 答案 [^。\n]{0,40} \\boxed\{\W*\}
    | \\boxed\{\W{0,3} (?:your|final)?[ _]? answer
    | ["'“‘`*] (?:final\ )?answer:
    | \b(?:form|format|with|after) :?\s+ (?:final\ )?answer:
    | \b(?:put|place|write|enclose) \ (?:your|the)\ (?:final\ )?answer\ (?:in|inside|within)\ a\ box\b
    | \bbox\ (?:your|the)\ (?:final\ )?answer
    """,
    re.IGNORECASE | re.VERBOSE,
)


def without_stock_instructions(question: str) -> str:
    for instruction in _STOCK:
        question = question.replace(instruction, "")
    return question.strip()


def has_instruction(question: str) -> bool:
    """Whether the text already asks for the answer in a form that the grader reads."""
    return _INSTRUCTION.search(question) is not None


def without_any_instruction(question: str) -> str:
    """Also without the sentences that ask for a form of answer in words of their own."""
    sentences = re.split(r"(?<=[.?。])\s+|\n", without_stock_instructions(question))
    return " ".join(sentence for sentence in sentences if not has_instruction(sentence)).strip()
