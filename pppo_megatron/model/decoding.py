"""Token ids to text, for grading. A step decodes some 20 million tokens on the rank that drives the fleet."""

from collections.abc import Callable
from functools import partial

from tokenizers import Tokenizer, decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode


def decoder(tokenizer: Tokenizer, vocab_size: int) -> Callable[[list[int]], str]:
    """A function from ids to text. It leaves out ids beyond the tokenizer's last, of which Qwen3 has 267."""
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return partial(tokenizer.decode, skip_special_tokens=False)
    # A byte-level token always stands for the same bytes, so a table does the work many times faster.
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    table = []
    for token_id in range(vocab_size):
        token = tokenizer.id_to_token(token_id) or ""
        if set(token) <= byte_of.keys():
            table.append(bytes(map(byte_of.__getitem__, token)))
        else:  # an added token, which is plain text
            table.append(token.encode())
    return lambda ids: b"".join([table[i] for i in ids]).decode(errors="replace")
