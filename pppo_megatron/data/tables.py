"""Files and Hub sets as tables whose cells are as their author wrote them.

Hub sets come through `datasets`. Local files go straight to their format's parser, because its loaders infer
a type for each column (`025` becomes 25.0, `NA` nothing) and keep a cache that an edit could leave stale.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from pppo_megatron.data.settings import DataSettings
from pppo_megatron.errors import InputError

MAX_MIB = {".parquet": 4096, ".jsonl": 4096, ".ndjson": 4096, ".csv": 4096, ".tsv": 4096, ".json": 256}
MAX_LINE_CHARACTERS = 2**24
MAX_NESTING = 32
BATCH_ROWS = 4096
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_CONFIGS = {"idavidrein/gpqa": "gpqa_diamond", "openai/gsm8k": "main"}


@dataclass(frozen=True)
class Table:
    columns: list[str]
    """A field `b` inside a column `a` is the column `a.b`."""
    select: Callable[[list[str]], Iterable[Sequence[Any]]]
    """Streams the named columns' cells, a row at a time. Can be called once."""


@contextmanager
def open_table(settings: DataSettings) -> Iterator[Table]:
    path = Path(settings.train).expanduser()
    if _is_hub_id(settings.train):
        yield _hub_table(settings)
        return
    try:
        suffix = _check_file(path, settings)
        if suffix == ".parquet":
            from pyarrow.parquet import ParquetFile

            # Small reads and batches: a single row group may hold the whole set.
            with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as parquet:
                yield _arrow_table(parquet.schema_arrow, parquet.iter_batches(BATCH_ROWS))
        else:
            with path.open(encoding="utf-8-sig") as file:
                yield _csv_table(file, suffix) if suffix in (".csv", ".tsv") else _json_table(file, suffix)
    except UnicodeError as error:
        raise InputError(f"the text is not UTF-8 ({error}). Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {error}") from error


def _is_hub_id(name: str) -> bool:
    path = Path(name)
    return bool(HUB_ID.fullmatch(name)) and not path.suffix[1:].isalpha() and not path.parent.is_dir()


def _check_file(path: Path, settings: DataSettings) -> str:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"no such file ({path.absolute()}). Give a file's path, or a Hub id as owner/name.")
    if path.is_dir() or suffix not in MAX_MIB:
        raise InputError(f"give one file whose name ends in {', '.join(MAX_MIB)}.")
    if settings.split or settings.config:
        raise InputError("data.split and data.config apply to Hub sets only. Remove them.")
    if path.stat().st_size > MAX_MIB[suffix] * 2**20:
        raise InputError(f"over the limit of {MAX_MIB[suffix]} MiB for a {suffix} file. Use a part of it.")
    return suffix


def _hub_table(settings: DataSettings) -> Table:
    import datasets
    import pyarrow

    try:
        config = settings.config or HUB_CONFIGS.get(settings.train.lower())
        splits = datasets.load_dataset(settings.train, config)
    except Exception as error:  # the Hub client, its transport and each format's loader have their own
        raise InputError(
            f"could not be loaded from the Hugging Face Hub: {error}\nCheck the id, data.config and the "
            "network. For a gated set, accept its terms on the Hub and set HF_TOKEN. A local file works too."
        ) from error
    pyarrow.default_memory_pool().release_unused()  # a first load leaves whole row groups in the pool
    split = settings.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"has no split {split!r}. Set data.split to one of: {', '.join(splits)}.")
    return _arrow_table(splits[split].data.schema, splits[split].data.to_reader(BATCH_ROWS))


def _arrow_table(schema: Any, batches: Iterable[Any]) -> Table:
    import pyarrow

    def flatten(table: Any) -> Any:
        flat = table.flatten()
        return flat if flat.schema == table.schema else flatten(flat)

    def cells(column: Any) -> Any:
        # Python has no float32: it would show 0.1 as 0.10000000149011612.
        return column.to_numpy() if column.type == pyarrow.float32() else column.to_pylist()

    def select(names: list[str]) -> Iterator[Sequence[Any]]:
        for batch in batches:
            table = flatten(pyarrow.table(batch))
            yield from zip(*(cells(table[name]) for name in names), strict=True)

    return Table(flatten(schema.empty_table()).column_names, select)


def bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"a line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
        yield line


def _csv_table(file: TextIO, suffix: str) -> Table:
    first = next((line for line in bounded_lines(file) if line.strip(' \t\n,;"')), "")
    if not first:
        raise InputError("it holds no rows.")
    try:
        delimiter = "\t" if suffix == ".tsv" else csv.Sniffer().sniff(first[:1000], ",;\t|").delimiter
    except csv.Error as error:
        raise InputError(
            f"the first row, {first.strip()[:80]!r}, is not a header of columns divided by commas, "
            "semicolons or tabs. Remove any title above the header."
        ) from error
    file.seek(0)
    rows = _csv_rows(file, delimiter)
    header = next((row for _, row in rows if "".join(row).strip()), [])

    def select(names: list[str]) -> Iterator[Sequence[Any]]:
        places = [header.index(name) for name in names]
        for line, row in rows:
            if not "".join(row).strip():
                yield [None] * len(names)
            elif len(row) != len(header):
                raise InputError(
                    f"line {line} has {len(row)} cells and the header has {len(header)}. "
                    f"Put double quotes around each cell that holds {delimiter!r} or a line break."
                )
            else:
                yield [row[place] for place in places]

    return Table(header, select)


def _csv_rows(file: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader(bounded_lines(file), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"the row at line {line} is not valid CSV ({error}). Check its quotes.") from error


def _json_table(file: TextIO, suffix: str) -> Table:
    texts = [file.read()] if suffix == ".json" else bounded_lines(file)
    rows = (row for line, text in enumerate(texts, 1) for row in _json_rows(text, line))
    head = list(islice(rows, BATCH_ROWS))
    columns = list(dict.fromkeys(chain.from_iterable(head)))
    return Table(columns, lambda names: ([row.get(name) for name in names] for row in chain(head, rows)))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InputError(f"an object repeats a key: {[key for key, _ in pairs][:20]}. Keep one of each.")
    return fields


_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_unique_keys)
_NOT_SPACE = re.compile(r"\S")


def _json_rows(text: str, line: int) -> Iterator[dict[str, Any]]:
    """The objects in a run of JSON values, each an object or a list of them. The text starts at `line`."""
    end = 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            for row in value if isinstance(value, list) else [value]:
                if not isinstance(row, dict | None):
                    raise InputError(f"each row must be a JSON object, but one is {str(row)[:80]!r}.")
                yield dict(_flat_items(row or {}))
    except json.JSONDecodeError as error:
        line += text.count("\n", 0, min(error.pos, len(text) - 1))
        raise InputError(
            f"line {line} is not valid JSON ({error.msg}, at {text[error.pos : error.pos + 30]!r}). "
            "A .jsonl file holds one object a line; a .json file holds a list of objects."
        ) from error
    except RecursionError as error:
        raise InputError(f"the JSON at line {line} is nested more than {MAX_NESTING} deep.") from error


def _flat_items(row: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise RecursionError
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flat_items(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value
