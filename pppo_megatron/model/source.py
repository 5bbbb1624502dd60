"""A model's folder: what is known about the model before any weight is read."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from pppo_megatron.errors import InputError
from pppo_megatron.model.decoding import decoder

ARCHITECTURES = ("qwen3", "qwen3_moe", "llama")
DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    generation: GenerationConfig

    @property
    def end_ids(self) -> list[int]:
        """Qwen3 names two end tokens, and only in its generation settings."""
        named = (self.generation.eos_token_id, self.config.eos_token_id, self.tokenizer.eos_token_id)
        return sorted(
            {i for ids in named if ids is not None for i in (ids if isinstance(ids, list) else [ids])}
        )

    @cached_property
    def decode(self) -> Callable[[list[int]], str]:
        return decoder(self.tokenizer.backend_tokenizer, self.config.vocab_size)

    def describe(self, folder: Path, dtype: str) -> None:
        """Write all that a model folder holds besides its weights."""
        type(self.config).from_dict(self.config.to_dict() | {"dtype": dtype}).save_pretrained(folder)
        self.generation.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)


def open_model(path: str) -> ModelSource:
    folder = model_folder(path)
    config = read_config(folder)
    with _reading(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = folder / "generation_config.json"
        defaults = json.loads(generation.read_bytes()) if generation.exists() else {}
    if tokenizer.vocab_size <= len(
        tokenizer.all_special_ids
    ):  # what transformers makes up when there is none
        raise InputError(f"the model in {folder} has no tokenizer files")
    return ModelSource(folder, config, tokenizer, GenerationConfig(**defaults))


def model_folder(path: str, weights: bool = True) -> Path:
    """A local folder as it is, or a Hub model's snapshot. Only safetensors are fetched: never pickles or code."""
    local = Path(path).expanduser()
    if local.is_dir():
        return local
    if path.count("/") > 1 or path.startswith((".", "/", "~")) or local.exists():
        raise InputError(f"model {path!r} is not a folder")
    try:
        return Path(snapshot_download(path, allow_patterns=DESCRIPTION + ["*.safetensors"] * weights))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"model {path!r} is not a folder, and the Hub did not give it: {reason}") from error


def read_config(folder: Path) -> PreTrainedConfig:
    """Refuses any feature that the Megatron model would silently leave out."""
    with _reading(folder):
        kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
        if kind not in ARCHITECTURES:
            raise InputError(f"the model in {folder} is a {kind!r}; supported are {', '.join(ARCHITECTURES)}")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    rope = config.rope_parameters["rope_type"]
    unsupported = {
        "biases": config.attention_bias or getattr(config, "mlp_bias", False),
        "sliding-window attention": getattr(config, "use_sliding_window", False),
        "quantized weights": getattr(config, "quantization_config", None),
        "dense layers among its experts": getattr(config, "mlp_only_layers", None)
        or getattr(config, "decoder_sparse_step", 1) != 1,
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope} RoPE scaling": rope not in ("default", "linear", "llama3"),
    }
    if used := [feature for feature, present in unsupported.items() if present]:
        raise InputError(f"the model in {folder} uses {' and '.join(used)}, which is not supported")
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the model in {folder}: {error}") from error
