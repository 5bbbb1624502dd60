"""From what a user names (a file, a folder, a glob or a Hub id) to its tables."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pppo_megatron.data.cells import printable
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.tables import (
    FORMATS,
    MAX_NESTING,
    SPREADSHEET_ADVICE,
    SourceTable,
    file_format,
    open_file,
)
from pppo_megatron.errors import InputError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_CONFIGS = {"idavidrein/gpqa": "gpqa_diamond", "openai/gsm8k": "main"}
SPLIT_IN_A_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing|set)?(?![a-z])")
NOT_SHARDS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def tables_of(source: str, settings: DataSettings) -> dict[str, Callable[[], SourceTable]]:
    """A function that opens each of the source's tables, by the name that messages give it."""
    path = Path(source).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return {source: partial(_saved_table, path, settings)}
    if path.is_dir():
        files = _shards(path, settings)
        if files:
            return {str(file): partial(open_file, file) for file in files}
    if is_hub_id(source):
        return {source: partial(_hub_table, source, settings)}

    if path.is_dir():
        raise InputError(f"the folder holds no file whose name ends in {', '.join(FORMATS)}.")
    if (settings.split or settings.config) and len(settings.sources) == 1:
        raise InputError("data.split and data.config apply to Hub sets and folders only. Remove them.")
    if path.exists():
        return {source: partial(open_file, path)}
    files = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]
    files = [file for file in files if _is_shard(file)]
    if not files:
        raise InputError(f"no such file ({path.absolute()}). Give a file's path, or a Hub id as owner/name.")
    return {str(file): partial(open_file, file) for file in files}


def is_hub_id(name: str) -> bool:
    path = Path(name)
    is_file_name = path.suffix[1:].isalpha() or path.suffix == ".bz2"
    return bool(HUB_ID.fullmatch(name)) and not is_file_name and not path.parent.is_dir()


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns a failure to read into an InputError that starts with `name`."""
    try:
        yield
    except InputError as error:
        raise InputError(printable(f"{name}: {error}")) from error
    except UnicodeError as error:
        advice = SPREADSHEET_ADVICE if file_format(Path(name)) == ".csv" else "Save it as UTF-8."
        raise InputError(f"{name}: the text is not UTF-8 ({error}). {advice}") from error
    except RecursionError as error:
        raise InputError(f"{name}: its values are nested more than {MAX_NESTING} deep.") from error
    except MemoryError as error:
        raise InputError(f"{name}: its contents do not fit in memory. Use a part of it.") from error
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(printable(f"{name}: cannot be read: {error}")) from error


def _is_shard(file: Path) -> bool:
    return file.is_file() and file_format(file) in FORMATS and file.name not in NOT_SHARDS


def _shards(folder: Path, settings: DataSettings) -> list[Path]:
    """The folder's files, at any depth. Where their paths name splits, only one split's: a test set stays out."""
    folder = folder / (settings.config or "")
    by_split = defaultdict(list)
    for name in sorted(glob.glob("**", root_dir=folder, recursive=True)):
        if _is_shard(folder / name):
            splits = SPLIT_IN_A_NAME.findall(name.lower())
            by_split[splits[-1] if splits else ""].append(folder / name)
    if "" in by_split and len(by_split) > 1 and not settings.split:
        named = next(files[0] for split, files in by_split.items() if split)
        raise InputError(
            f"{named.name} belongs to a split and {by_split[''][0].name} to none. "
            "Choose the files with a glob, or the split with data.split."
        )
    return _choose_split(by_split, settings) if by_split else []


def _choose_split[T](splits: Mapping[str, T], settings: DataSettings) -> T:
    if len(splits) == 1 and (not settings.split or "" in splits):
        return next(iter(splits.values()))
    split = settings.split or "train"
    if split not in splits:
        names = sorted(filter(None, splits), key=lambda name: name != "train")
        raise InputError(f"has no split {split!r}. Set data.split to one of: {', '.join(names)}.")
    return splits[split]


def _saved_table(folder: Path, settings: DataSettings) -> SourceTable:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(f"is not a whole folder of save_to_disk ({error!r}).") from error
    return _split_table(saved if isinstance(saved, datasets.DatasetDict) else {"": saved}, settings)


def _hub_table(hub_id: str, settings: DataSettings) -> SourceTable:
    import datasets

    try:
        splits = datasets.load_dataset(hub_id, settings.config or HUB_CONFIGS.get(hub_id.lower()))
    except Exception as error:  # the Hub client, its transport and each format's loader have their own
        raise InputError(
            f"could not be loaded from the Hugging Face Hub: {error}\nCheck the id, data.config and the "
            "network. For a gated set, accept its terms on the Hub and set HF_TOKEN. A local file works too."
        ) from error
    return _split_table(splits, settings)


def _split_table(splits: Mapping[str, Any], settings: DataSettings) -> SourceTable:
    from pppo_megatron.data.arrow import loaded_table

    return loaded_table(_choose_split(splits, settings).data)
