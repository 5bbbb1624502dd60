"""What one cell holds: a text, a chat, or a value for a user's verifier."""

import ast
import hashlib
import re
import unicodedata
from datetime import date, time
from decimal import Decimal
from numbers import Real
from typing import Any

from pppo_megatron.data.problem import Message
from pppo_megatron.errors import InputError

MAX_CELL_CHARACTERS = 1_000_000
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}

# JSON reads `\f`, `\b`, `\t`, `\r` and `\n` as control characters. These are LaTeX commands that began with one.
_ESCAPE_LETTERS = {"\f": "f", "\b": "b", "\t": "t", "\r": "r", "\n": "n"}
_BROKEN_COMMAND = re.compile(
    r"""
      \x08 (?=[a-z]) | \f (?= rac | orall | lat\b | box | loor | rown )
    | \t (?= imes(?![a-z]) | ext[a-z]{0,6}\s?\{ | extstyle | heta | frac | binom | riangle | ilde | herefore | anh )
    | \r (?= ight | angle | floor | ceil | ho(?![a-z]) | [vV]ert | brace )
    | \n (?= (?:abla|otin|leq|geq|subseteq)(?![a-z]) | eq\ [^=] )
    | (?P<also_a_word> \t (?= (?:an|o|au|op)(?![a-z.]) ) | \r (?= m\b ) | \n (?= (?:e|eq|eg|u|ot|mid)(?![a-z).]) ) )
    """,
    re.VERBOSE,
)
# Doubled as it should be, or single and no escape.
_BACKSLASH_OF_LATEX = re.compile(r"""\\\\|\\(?!["']|[nt](?![a-z])|u[0-9a-fA-F]{4})""")
_QUOTED_LIST = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)


class JsonNumber(str):
    """A number as a JSON file spells it. A float would lose the zero of `0.10`, or the digits of a long gold."""


def as_text(cell: Any) -> str:
    """A text or a number as text, without surrounding white space. A missing value is empty."""
    match cell:
        case str() if len(cell) > MAX_CELL_CHARACTERS:
            raise InputError(f"a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters.")
        case str():
            return str(cell).strip()
        case None | []:
            return ""
        case [str() | Real() as only]:
            return as_text(only)
        case bool():
            return str(cell).lower()
        case Real() if cell != cell:  # NaN marks a missing number
            return ""
        case Real() | Decimal():  # an exponent's "e" would read as Euler's number
            return format(Decimal(str(cell)), "f")
        case date() | time():
            return cell.isoformat()
    raise InputError(f"expected one text or number, but found {str(cell)[:80]}.")


def as_value(cell: Any) -> Any:
    """The cell in Python's own types, with numbers as numbers at any depth."""
    match cell:
        case JsonNumber() if cell.lstrip("-").isdigit():
            return int(cell)
        case JsonNumber():
            return float(cell)
        case list():
            return [as_value(item) for item in cell]
        case dict():
            return {key: as_value(item) for key, item in cell.items()}
        case Real() if not isinstance(cell, int | float):  # numpy's float32
            return float(str(cell))
    return cell


def unquoted_list(cell: Any) -> Any:
    """The list, if the cell is a text such as `["42"]` that spells a list of texts. Otherwise the cell."""
    if not isinstance(cell, str) or not _QUOTED_LIST.fullmatch(cell.strip()):
        return cell
    literal = _BACKSLASH_OF_LATEX.sub(r"\\\\", cell.strip())
    literal = re.sub(r"'\s+'", "', '", literal)  # numpy prints a list without commas
    try:
        items = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError):
        return cell
    return items if isinstance(items, list) else cell


def is_chat(cell: Any) -> bool:
    if not isinstance(cell, list) or not cell or not isinstance(cell[0], dict):
        return False
    return {"role", "content"} <= cell[0].keys() or {"from", "value"} <= cell[0].keys()


def as_chat(cell: Any) -> list[Message]:
    """The cell's messages, in OpenAI's keys or in ShareGPT's. A plain text is one user message."""
    if not is_chat(cell):
        return [Message("user", as_text(cell))]
    messages = []
    for message in cell:
        if not isinstance(message, dict) or not (message.get("role") or message.get("from")):
            raise InputError(f"a chat holds a message without a role: {str(message)[:80]}.")
        role = as_text(message.get("role") or message["from"]).lower()
        content = message.get("content", message.get("value"))
        messages.append(Message(ROLES.get(role, role), _message_text(content)))
    return messages


def _message_text(content: Any) -> str:
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return as_text(content)
    if any(part.get("type") != "text" for part in content):
        raise InputError("a message holds something other than text, such as an image.")
    return "\n".join(as_text(part.get("text")) for part in content)


def with_backslashes_restored(cell: Any, is_formula: bool = False) -> Any:
    r"""Undoes what JSON makes of LaTeX that was typed with one backslash: `"\frac12"` is a form feed and `rac12`.

    A tab before `an` may be `\tan` or may be meant, so the shortest commands are restored only in a formula:
    between dollar signs, or anywhere in a cell that `is_formula`.
    """

    def restore(match: re.Match[str]) -> str:
        if match["also_a_word"] and not is_formula and not _in_a_formula(match.string, match.start()):
            return match[0]
        return "\\" + _ESCAPE_LETTERS[match[0]]

    match cell:
        case JsonNumber():
            return cell
        case str() if len(cell) <= MAX_CELL_CHARACTERS:
            return _BROKEN_COMMAND.sub(restore, cell)
        case list():
            return [with_backslashes_restored(item, is_formula) for item in cell]
        case dict():
            return {key: with_backslashes_restored(item, is_formula) for key, item in cell.items()}
    return cell


def _in_a_formula(text: str, place: int) -> bool:
    r"""Between `\(` and `\)`, or between single dollar signs that are not those of prices."""
    before = text[max(0, place - 2000) : place].replace("$$", "").replace(r"\$", "")
    closes = re.match(r"[^$]*\$(?!\d)", text[place : place + 2000])
    if before.count("$") % 2 == 1 and closes:
        return True
    return before.count(r"\(") > before.count(r"\)")


def squeezed(text: str) -> str:
    """The same for texts that differ only in white space or in how accents are encoded."""
    return unicodedata.normalize("NFC", "".join(text.split()))


def digest(text: str) -> str:
    return hashlib.sha256(squeezed(text).encode()).hexdigest()[:16]


def printable(text: str) -> str:
    """The text with each character that a terminal would obey, such as an escape, spelt out."""
    return re.sub(
        "[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], text
    )
