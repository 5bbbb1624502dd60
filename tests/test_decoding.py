from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from pppo_megatron.model.decoding import decoder

trained = ByteLevelBPETokenizer()
trained.train_from_iterator(["so θ = π/2, 答案是 7 🙂\n"] * 3, vocab_size=290, show_progress=False)
TOKENIZER = Tokenizer.from_str(trained.to_str())
TOKENIZER.add_special_tokens(["<|im_end|>", "<｜end of 思考｜>"])
TOKENIZER.add_tokens(["</think>", "é"])
SIZE = TOKENIZER.get_vocab_size() + 5  # as in Qwen3, the last ids have no text
IDS = st.lists(st.integers(0, SIZE - 1) | st.integers(256, SIZE - 1))


@given(IDS)
def test_the_table_gives_the_tokenizers_own_text_even_from_broken_characters(ids):
    assert decoder(TOKENIZER, SIZE)(ids) == TOKENIZER.decode(ids, skip_special_tokens=False)
