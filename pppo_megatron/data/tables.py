"""Files as tables whose cells are as their author wrote them.

Parquet and Arrow go to pyarrow. CSV and JSON go to the standard library, because the readers of pyarrow and
`datasets` give each column one type: `025` becomes 25, `NA` nothing, and a column of `7` and `"1/2"` an error.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from pppo_megatron.data.cells import JsonNumber, is_chat
from pppo_megatron.errors import InputError

FORMATS = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
COMPRESSIONS = (".gz", ".bz2", ".zst")
MAX_FILE_MIB = 4096
MAX_JSON_MIB = 256
MAX_LINE_CHARACTERS = 2**24
MAX_NESTING = 32
JSON_EXAMPLES = 4096
SPREADSHEET_ADVICE = 'In a spreadsheet, save it as "CSV UTF-8".'


@dataclass(frozen=True)
class SourceTable:
    """One file or Hub split. A field `b` inside a column `a` is the column `a.b`."""

    columns: list[str]
    """The columns that hold texts, numbers or lists."""
    objects: list[str]
    """The columns that hold other columns."""
    select: Callable[[list[str]], Iterable[Sequence[Any]]]
    """Streams the named columns' cells, a row at a time."""
    semicolons: bool = False
    """A spreadsheet divides cells by semicolons where the comma is the decimal mark."""
    is_json: bool = False
    first_row: int = 1
    """The number that messages give the first row. A CSV file's rows are numbered as a spreadsheet shows them."""


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in COMPRESSIONS else path


def file_format(path: Path) -> str:
    """`.jsonl` for `a.jsonl` and for `a.jsonl.gz`."""
    return without_compression(path).suffix.lower()


def open_file(path: Path) -> SourceTable:
    suffix = file_format(path)
    if suffix not in FORMATS:
        raise InputError(
            f"give a file whose name ends in {', '.join(FORMATS)}, or a folder of them. {SPREADSHEET_ADVICE}"
        )
    if path.stat().st_size > MAX_FILE_MIB * 2**20:
        raise InputError(f"over the limit of {MAX_FILE_MIB} MiB for a file. Divide it into shards.")
    if suffix in (".csv", ".tsv"):
        return _csv_table(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_table(path)

    from pppo_megatron.data import arrow

    return arrow.parquet_table(path) if suffix == ".parquet" else arrow.ipc_table(path)


def bounded_lines(file: TextIO) -> Iterator[str]:
    """The file's lines, without ever holding one that is over the limit."""
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"a line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
        yield line


def _open_text(path: Path) -> TextIO:
    if path.suffix not in COMPRESSIONS:
        return path.open(encoding="utf-8-sig")
    import pyarrow

    return io.TextIOWrapper(pyarrow.input_stream(path), encoding="utf-8-sig")


def _csv_table(path: Path) -> SourceTable:
    delimiter = "\t" if file_format(path) == ".tsv" else _delimiter(path)
    header_number, header = _csv_header(path, delimiter)

    def select(names: list[str]) -> Iterator[Sequence[Any]]:
        places = [header.index(name) for name in names]
        rows = _csv_rows(path, delimiter)
        next(row for _, row in rows if row == header)
        for line, row in rows:
            if not "".join(row).strip():
                yield [None] * len(names)
            elif len(row) == len(header):
                yield [row[place] for place in places]
            else:
                raise InputError(
                    f"line {line} has {len(row)} cells and the header has {len(header)}. "
                    f"Put double quotes around each cell that holds {delimiter!r} or a line break."
                )

    return SourceTable(header, [], select, semicolons=delimiter == ";", first_row=header_number + 1)


def _csv_header(path: Path, delimiter: str) -> tuple[int, list[str]]:
    """The first row that is not blank, with its number in a spreadsheet. An empty file has no columns."""
    number = 0
    for _, row in _csv_rows(path, delimiter):
        if row[:1] == ["sep="]:  # a first line `sep=;` is for Excel, which does not show it
            continue
        number += 1
        if "".join(row).strip():
            return number, row
    return number, []


def _delimiter(path: Path) -> str:
    with _open_text(path) as file:
        first = next((line for line in bounded_lines(file) if line.strip(' \t\n,;"')), ",")
    if re.fullmatch(r"sep=[,;\t|]\n", first):
        return first[4]
    try:
        return csv.Sniffer().sniff(first[:1000], ",;\t|").delimiter
    except csv.Error as error:
        raise InputError(
            f"the first row, {first.strip()[:80]!r}, is not a header of columns divided by commas, "
            "semicolons or tabs. Remove any title above the header."
        ) from error


def _csv_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it starts."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    line = 1
    with _open_text(path) as file:
        reader = csv.reader(bounded_lines(file), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"the row at line {line} is not valid CSV ({error}). Check its quotes."
            ) from error


def _json_table(path: Path) -> SourceTable:
    """A first pass finds the columns, as any row may bring a new one."""
    columns: dict[str, tuple[str, ...]] = {}
    objects: dict[str, tuple[str, ...]] = {}
    seen_keys: set[str] = set()
    for number, row in enumerate(_json_rows(path, _PLAIN_DECODER)):
        if number < JSON_EXAMPLES or not seen_keys.issuperset(row):
            seen_keys.update(row)
            for keys, value in _json_fields(row):
                found = objects if isinstance(value, dict) else columns
                found[".".join(keys)] = keys

    def select(names: list[str]) -> Iterator[Sequence[Any]]:
        wanted = [columns.get(name) or objects[name] for name in names]
        for row in _json_rows(path, _EXACT_DECODER):
            yield [_json_cell(row, keys) for keys in wanted]

    return SourceTable(list(columns), list(objects), select, is_json=True)


def _json_fields(row: dict[str, Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(parents) >= MAX_NESTING:
        raise RecursionError
    for key, value in row.items():
        yield (*parents, key), value
        if isinstance(value, dict):
            yield from _json_fields(value, (*parents, key))


def _json_cell(value: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise InputError(f"an object repeats a key: {[key for key, _ in pairs][:20]}. Keep one of each.")
    return fields


_PLAIN_DECODER = json.JSONDecoder(parse_int=str)
_EXACT_DECODER = json.JSONDecoder(
    parse_int=JsonNumber, parse_float=JsonNumber, object_pairs_hook=_unique_keys
)
_NOT_SPACE = re.compile(r"\S")


def _json_rows(path: Path, decoder: json.JSONDecoder) -> Iterator[dict[str, Any]]:
    """The file's objects. A row that is a bare chat becomes the column `messages`."""
    with _open_text(path) as file:
        texts = [_whole_text(file)] if file_format(path) == ".json" else bounded_lines(file)
        for line, text in enumerate(texts, 1):
            for row in _json_values(text, line, decoder):
                if isinstance(row, dict | None):
                    yield row or {}
                elif is_chat(row):
                    yield {"messages": row}
                else:
                    raise InputError(f"each row must be a JSON object, but one is {str(row)[:80]!r}.")


def _whole_text(file: TextIO) -> str:
    text = file.read(MAX_JSON_MIB * 2**20 + 1)
    if len(text) > MAX_JSON_MIB * 2**20:
        raise InputError(f"over the limit of {MAX_JSON_MIB} MiB for a .json file. Save it as JSONL.")
    return text


def _json_values(text: str, line: int, decoder: json.JSONDecoder) -> Iterator[Any]:
    """The rows in a run of JSON values, each a row or a list of rows. The text starts at `line`."""
    end = 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            if isinstance(value, list) and not is_chat(value):
                yield from value
            else:
                yield value
    except json.JSONDecodeError as error:
        line += text.count("\n", 0, min(error.pos, len(text) - 1))
        advice = "A .jsonl file holds one object a line; a .json file holds a list of objects."
        if "escape" in error.msg:
            advice = r"In JSON, write each of LaTeX's backslashes twice, as in \\sqrt."
        place = text[error.pos : error.pos + 30]
        raise InputError(f"line {line} is not valid JSON ({error.msg}, at {place!r}). {advice}") from error
