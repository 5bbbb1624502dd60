"""A model's folder: what is known about the model before any weight is read."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from pppo_megatron.errors import InputError
from pppo_megatron.model import description
from pppo_megatron.model.architectures import ARCHITECTURES, shape_of, unsupported_features
from pppo_megatron.model.decoding import decoder
from pppo_megatron.model.hf_files import has_own_head
from pppo_megatron.model.rope import rope_entries, settle_rope, unsupported_rope

# The files beside the weights that are fetched from the Hub, and that a conversion carries over.
DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelSource:
    """A model without its weights. `open_model` makes one."""

    folder: Path
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    generation: GenerationConfig
    files: description.Description = field(default_factory=dict, repr=False)
    """Held in memory, as the folder may be a checkpoint that its own run prunes."""

    @property
    def end_ids(self) -> list[int]:
        """Every token that ends a response. Qwen3 names two, and only in its generation settings."""
        ids = set()
        for named in (self.generation.eos_token_id, self.config.eos_token_id, self.tokenizer.eos_token_id):
            if isinstance(named, list):
                ids.update(named)
            elif named is not None:
                ids.add(named)
        return sorted(ids)

    @cached_property
    def decode(self) -> Callable[[list[int]], str]:
        """A function from token ids to text, special tokens included."""
        return decoder(self.tokenizer.backend_tokenizer, self.config.vocab_size)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """All but the weights that decides what the model computes, as plain JSON values.

        Two folders give equal facts however their files spell them. The tokenizer and the chat template are digests.
        """
        tokenizer = json.loads(self.tokenizer.backend_tokenizer.to_str())
        del tokenizer["padding"], tokenizer["truncation"]  # left behind by the last call
        return {
            **shape_of(self.config),
            **rope_entries(self.config.rope_parameters),
            "end_ids": self.end_ids,
            "tokenizer": _digest(tokenizer),
            "chat_template": _digest(self.tokenizer.chat_template),
        }

    def describe(self, folder: Path, dtype: str, chat_template: str | None = None) -> None:
        """Write all that a model folder holds besides its weights: the source's own files, byte for byte.

        Args:
            folder: where to write. It must exist.
            dtype: the type of the weights that go with the files, such as "bfloat16".
            chat_template: a template to store in place of the source's.
        """
        files = description.with_dtype(self.files, dtype)
        if chat_template is not None:
            files = description.with_chat_template(files, chat_template)
        description.write_description(folder, files)


def open_model(path: str) -> ModelSource:
    """Read the config and the tokenizer of a Hub model, a Hugging Face folder or a Megatron checkpoint."""
    folder = model_folder(path)
    config = read_config(folder)
    with _reading(folder):
        files = description.read_description(folder, config.tie_word_embeddings)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = GenerationConfig(**json.loads(files.get(description.GENERATION_CONFIG, b"{}")))
    # Without files, `transformers` makes up a tokenizer that has only special tokens.
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise InputError(f"the model in {folder} has no tokenizer files")
    return ModelSource(folder, config, tokenizer, generation, files)


def model_folder(path: str, weights: bool = True) -> Path:
    """A local folder as it is, or a Hub model's snapshot. Only safetensors are fetched: never pickles or code."""
    local = Path(path).expanduser()
    if local.is_dir():
        return local
    if path.count("/") > 1 or path.startswith((".", "/", "~")) or local.exists():
        raise InputError(f"model {path!r} is not a folder")
    patterns = [*DESCRIPTION, "*.safetensors"] if weights else DESCRIPTION
    try:
        return Path(snapshot_download(path, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"model {path!r} is not a folder, and the Hub did not give it: {reason}") from error


def read_config(folder: Path) -> PreTrainedConfig:
    """The folder's config, corrected to the model that `transformers` would load from it.

    Raises:
        InputError: the model has a feature that the Megatron model would silently leave out.
    """
    with _reading(folder):
        kind = json.loads((folder / description.CONFIG).read_bytes()).get("model_type")
        if kind not in ARCHITECTURES:
            raise InputError(f"the model in {folder} is a {kind!r}; supported are {', '.join(ARCHITECTURES)}")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if features := unsupported_features(config) + unsupported_rope(config):
        raise InputError(f"the model in {folder} uses {' and '.join(features)}, which is not supported")
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settle_rope(config)
    if config.tie_word_embeddings and has_own_head(folder):
        config.tie_word_embeddings = False
    return config


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, StrictDataclassError) as error:
        raise InputError(f"cannot read the model in {folder}: {error}") from error
