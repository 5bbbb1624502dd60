"""`data.template`: a question made from a row's cells, in a text that may itself hold LaTeX."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pppo_megatron.errors import InputError

_BRACES = re.compile(r"\{\{(?P<doubled>[^{}]*)\}\}|\{(?P<single>[^{}]*)\}")
_TAKES_AN_ARGUMENT = re.compile(r"(?:\\[a-zA-Z]+(?:\[[^\]]*\])?|[\\^_}])\Z")
_NAME = re.compile(r"[^\W\d][\w .-]*")
_TYPED_LINE_BREAK = re.compile(r"\\n(?![a-z])")  # as a shell passes it on; `\neq` and `\nu` are LaTeX


@dataclass(frozen=True)
class Template:
    """`texts` has one more item than `columns`: the cells go between them."""

    texts: list[str]
    columns: list[str]

    def fill(self, cells: Mapping[str, str]) -> str:
        pieces = [self.texts[0]]
        for column, text in zip(self.columns, self.texts[1:], strict=True):
            pieces += [cells[column], text]
        return "".join(pieces).strip()


def parse_template(template: str, find: Callable[[str], str | None], gold_column: str | None) -> Template:
    r"""`find` gives the column of a name, if there is one.

    `{name}` is that column's cell, and `{{name}}` is the text `{name}`. Braces that are a LaTeX argument stay:
    `\frac{a}{b}` is filled inside them if `a` and `b` are columns, and `\boxed{answer}` never gives the gold away.
    """
    template = _TYPED_LINE_BREAK.sub("\n", template)
    texts = [""]
    columns = []
    end = 0
    for braces in _BRACES.finditer(template):
        texts[-1] += template[end : braces.start()]
        end = braces.end()
        name = braces["single"] or braces["doubled"] or ""
        column = find(name) if name else None
        is_argument = _TAKES_AN_ARGUMENT.search(texts[-1]) is not None
        is_field = braces["single"] and not is_argument
        if is_argument and column == name and column != gold_column:
            texts[-1] += "{"
            texts.append("}")
            columns.append(name)
        elif is_field and column:
            texts.append("")
            columns.append(column)
        elif is_field and _NAME.fullmatch(name):
            raise InputError(
                f"data.template names {{{name}}}, which is no column. Write {{{{{name}}}}} for the braces themselves."
            )
        else:
            texts[-1] += f"{{{name}}}"
    texts[-1] += template[end:]
    if not columns:
        raise InputError('data.template names no column. Write one in single braces, as in "{question}".')
    return Template(texts, columns)
