"""The files of a model folder other than its weights: the config, the generation settings and the tokenizer.

They are copied, not saved again through `transformers`. Its release 5 writes files that release 4 misreads without
an error: a `rope_theta` of 1,000,000 becomes 10,000.
"""

import json
from pathlib import Path
from typing import Any

from pppo_megatron.model.rope import rope_entries

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
FILES = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)

Description = dict[str, bytes]
"""Each file's content, by name."""


def read_description(folder: Path, tied: bool) -> Description:
    """The folder's files as they are, unless some reader would get another model from them.

    `tied` says whether the head really is the embedding. Most readers believe a config that says so wrongly, and
    drop the head.
    """
    files = {name: (folder / name).read_bytes() for name in FILES if (folder / name).is_file()}
    if not tied:
        files = _with_entries(files, CONFIG, tie_word_embeddings=False)
    if _is_first_format_checkpoint(folder):
        files = for_transformers_4(files)
    return files


def write_description(folder: Path, files: Description) -> None:
    """Write the files into a folder that exists."""
    for name, content in files.items():
        (folder / name).write_bytes(content)


def with_dtype(files: Description, dtype: str) -> Description:
    """State the weights' type under whichever key the config uses for it."""
    return _with_entries(files, CONFIG, dtype=dtype, torch_dtype=dtype)


def with_chat_template(files: Description, template: str) -> Description:
    """Replace the chat template in both places where readers look for it."""
    files = _with_entries(files, TOKENIZER_CONFIG, chat_template=template)
    return files | {CHAT_TEMPLATE: template.encode()}


def for_transformers_4(files: Description) -> Description:
    """Files that `transformers` 5 saved, changed so that release 4 reads the same model from them."""
    config = json.loads(files[CONFIG])
    if "rope_parameters" in config:
        config |= rope_entries(config.pop("rope_parameters"))
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    files = files | {CONFIG: _json_bytes(config)}
    if TOKENIZER_CONFIG in files:
        tokenizer = json.loads(files[TOKENIZER_CONFIG])
        if isinstance(tokenizer.get("extra_special_tokens"), list):
            tokenizer["additional_special_tokens"] = tokenizer.pop("extra_special_tokens")
        if tokenizer.get("tokenizer_class") == "TokenizersBackend":
            tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
        files[TOKENIZER_CONFIG] = _json_bytes(tokenizer)
    return files


def _is_first_format_checkpoint(folder: Path) -> bool:
    """A training checkpoint of format 1 holds its model's description as `transformers` 5 saved it again."""
    path = folder / "pppo.json"
    manifest = json.loads(path.read_bytes()) if path.exists() else {}
    return manifest.get("format") == 1 and bool(manifest.get("progress"))


def _with_entries(files: Description, name: str, **entries: Any) -> Description:
    """Set those of the entries that a JSON file already has. If none changes, it keeps its bytes."""
    old = json.loads(files.get(name, b"{}"))
    new = {key: entries.get(key, value) for key, value in old.items()}
    return files if new == old else files | {name: _json_bytes(new)}


def _json_bytes(entries: dict[str, Any]) -> bytes:
    return (json.dumps(entries, indent=2, ensure_ascii=False) + "\n").encode()
