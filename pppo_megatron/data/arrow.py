"""Parquet files, Arrow files and `datasets` splits as tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pppo_megatron.data.tables import SourceTable
from pppo_megatron.errors import InputError

BATCH_ROWS = 4096
SMALL_FILE_BYTES = 8 * 2**20
MAX_EXPANSION = 2000
FREE_EXPANSION_BYTES = 128 * 2**20
BYTES_A_VALUE = 16


def parquet_table(path: Path) -> SourceTable:
    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        # Small reads and batches: a single row group may hold the whole set.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, columns=columns)

    if path.stat().st_size < SMALL_FILE_BYTES:
        _refuse_huge_expansion(path)
    with pq.ParquetFile(path) as file:
        return _table(file.schema_arrow, batches)


def ipc_table(path: Path) -> SourceTable:
    """An `.arrow` file: a stream, as `datasets` writes it, or a file with a footer, as Feather is."""
    source = pa.memory_map(str(path))
    open_reader = pa.ipc.open_file if source.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
    return loaded_table(open_reader(source).read_all())


def loaded_table(table: Any) -> SourceTable:
    """A pyarrow table, or the one inside a `datasets.Dataset`."""
    pa.default_memory_pool().release_unused()  # a first load from the Hub leaves whole row groups in the pool
    return _table(table.schema, lambda columns: table.to_reader(BATCH_ROWS))


def _table(schema: pa.Schema, batches: Callable[[list[str]], Iterable[pa.RecordBatch]]) -> SourceTable:
    fields = list(_fields(schema))
    keys_by_name = {".".join(keys): keys for keys, _ in fields}

    def select(names: list[str]) -> Iterator[Sequence[Any]]:
        wanted = [keys_by_name[name] for name in names]
        for batch in batches(list({keys[0] for keys in wanted})):
            yield from zip(*(_cells(batch, keys) for keys in wanted), strict=True)

    columns = [".".join(keys) for keys, is_object in fields if not is_object]
    objects = [".".join(keys) for keys, is_object in fields if is_object]
    return SourceTable(columns, objects, select)


def _fields(
    fields: Iterable[pa.Field], parents: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The keys that lead to each field, and whether it holds other fields."""
    for field in fields:
        keys = (*parents, field.name)
        is_object = pa.types.is_struct(field.type)
        yield keys, is_object
        if is_object:
            yield from _fields(field.type, keys)


def _cells(batch: pa.RecordBatch, keys: tuple[str, ...]) -> Sequence[Any]:
    column = batch.column(keys[0])
    for key in keys[1:]:
        column = column.flatten()[column.type.get_field_index(key)]
    if column.type == pa.float32():  # Python has no float32: it would show 0.1 as 0.10000000149011612
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()


def _refuse_huge_expansion(path: Path) -> None:
    """A few hundred bytes of parquet can stand for a billion values, or for a long text in every row."""
    size = path.stat().st_size
    limit = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * size)
    expanded = 0.0
    for part in _expanded_sizes(path):
        expanded += part
        if expanded > limit:
            raise InputError(
                f"its {size:,} bytes would expand to over {limit // 2**20:,} MiB, which is the limit for a "
                "parquet file of that size. Remove repeated rows and oversized cells."
            )


def _expanded_sizes(path: Path) -> Iterator[float]:
    """Estimates that add up to the file's size in memory. Each comes before the read that it could make unsafe."""
    metadata = pq.read_metadata(path)
    columns = list(metadata.schema)
    with (
        pq.ParquetFile(path) as plain,
        pq.ParquetFile(path, read_dictionary=[column.path for column in columns]) as encoded,
    ):
        for group, index in product(range(metadata.num_row_groups), range(len(columns))):
            chunk = metadata.row_group(group).column(index)
            yield chunk.total_uncompressed_size + (BYTES_A_VALUE + columns[index].length) * chunk.num_values
            # Two encodings store a text once for many rows: as a dictionary's entry, or as a shared prefix.
            repeats_texts = chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings
            if repeats_texts and chunk.physical_type == "BYTE_ARRAY" and chunk.num_values:
                file = encoded if chunk.has_dictionary_page else plain
                first_row = next(file.reader.iter_batches(1, [group], [index]))
                yield _mean_text_bytes(first_row.column(0)) * chunk.num_values


def _mean_text_bytes(column: pa.Array) -> float:
    """Of the texts, or the dictionary's entries, at the bottom of a column that has one leaf."""
    while pa.types.is_nested(column.type):
        column = column.field(0) if pa.types.is_struct(column.type) else column.values
    texts = column.dictionary if pa.types.is_dictionary(column.type) else column
    return texts.nbytes / max(1, len(texts))
