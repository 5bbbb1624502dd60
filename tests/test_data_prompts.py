import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from pppo_megatron.data.instructions import has_instruction
from pppo_megatron.data.problem import Message, Problem, Prompt
from pppo_megatron.data.prompts import build_prompts
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.splits import draw, hold_out
from pppo_megatron.errors import InputError

INSTRUCTION = DataSettings(train="x").instruction
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}>{{ '<think>\\n' if enable_thinking }}"


def byte_tokenizer(template):
    """One token a byte; like Llama's, it adds a start token of its own."""
    vocabulary = {token: i for i, token in enumerate(["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)


def build(template, *questions, **settings):
    tokenizer, problems = byte_tokenizer(template), [Problem(q, q, "1") for q in questions]
    prompts = build_prompts(problems, tokenizer, DataSettings(train="x", **settings))
    return [(tokenizer.decode(prompt.ids), prompt.opens_thinking) for prompt in prompts]


def test_qwen3_template(shared_data):
    template = json.loads((shared_data / "qwen3_tokenizer_config.json").read_text())["chat_template"]
    text = f"<|im_start|>user\nQ?\n\n{INSTRUCTION}<|im_end|>\n<|im_start|>assistant\n"
    assert build(template, "Q?") == [(text, False)]
    assert build(template, "Q?", thinking=False) == [(text + "<think>\n\n</think>\n\n", False)]


def chat_prompt(template, *earlier, **settings):
    tokenizer = byte_tokenizer(template)
    problem = Problem("id", "Q?", "1", earlier=tuple(Message(*message) for message in earlier))
    [prompt] = build_prompts([problem], tokenizer, DataSettings(train="x", instruction="Go.", **settings))
    return tokenizer.decode(prompt.ids)


def test_earlier_messages_are_sent_in_their_roles(shared_data):
    template = json.loads((shared_data / "qwen3_tokenizer_config.json").read_text())["chat_template"]
    earlier = [("system", "Be brief."), ("user", "1+1?"), ("assistant", "2")]
    turns = [f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in [*earlier, ("user", "Q?\n\nGo.")]]
    assert chat_prompt(template, *earlier) == "".join(turns) + "<|im_start|>assistant\n"


def test_a_system_message_that_gives_an_instruction_is_the_only_one():
    assert chat_prompt(None, ("system", INSTRUCTION)) == f"<s>{INSTRUCTION}\n\nQ?"


def test_a_base_models_template_from_a_text_or_a_file(tmp_path):
    jinja = "User: {{ messages[-1].content }} Assistant:"
    (tmp_path / "base.jinja").write_text(jinja)
    for named in (jinja, str(tmp_path / "base.jinja")):
        assert chat_prompt(None, chat_template=named) == "User: Q?\n\nGo. Assistant:"
        assert chat_prompt(TEMPLATE, chat_template=named) == "User: Q?\n\nGo. Assistant:"
        assert DataSettings(train="x", chat_template=named).wording["chat_template"] == jinja
    with pytest.raises(ValueError, match="neither a Jinja template nor a file"):
        DataSettings(train="x", chat_template="absent.jinja")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('no system role') }}", "no system role.*data.system_role=false"),
        ("{{ messages[-1].content }}", "leaves out the system message"),
        ("{{ messages[0].content }}", "leaves out the user message"),
        ("{% for %}", "chat template failed"),
    ],
)
def test_a_template_that_loses_a_message_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        chat_prompt(template, ("system", "Be brief."))


def test_one_start_token_and_open_thinking():
    assert build(TEMPLATE, "Q?", instruction="Go.") == [("<s>Q?\n\nGo.><think>\n", True)]
    assert build(TEMPLATE, "<think>?", instruction="", thinking=False) == [("<s><think>?>", False)]


def test_plain_text_without_a_template():
    assert build(None, "Q?", instruction="") == [("<s>Q?", False)]


def test_unusable_prompts_are_dropped_aloud(caplog):
    settings = {"instruction": "", "thinking": False, "max_prompt_tokens": 6}
    assert build(TEMPLATE, "12345", "1234", "<s>", **settings) == [("<s>1234>", False)]
    assert "1 prompts longer than data.max_prompt_tokens=6" in caplog.text
    assert "1 prompts that hold the tokenizer's special tokens" in caplog.text
    with pytest.raises(InputError, match="max_prompt_tokens=6"):
        build(TEMPLATE, "12345", **settings)


@pytest.mark.parametrize(
    "instruction",
    [
        INSTRUCTION,
        r"Put the result in $\boxed{...}$.",
        r"Write your answer using \boxed.",
        r"Use \boxed{} for the final answer.",
        r"End with \boxed{your answer}.",
        r"请将最终答案放在\boxed{}中。",
        'Finish with a line "Answer: <number>".',
        "The last line should be of the form Answer: X",
        "Box your final answer.",
    ],
)
def test_no_second_instruction(instruction):
    assert build(None, f"Q? {instruction}") == [(f"<s>Q? {instruction}", False)]


@pytest.mark.parametrize(
    "question",
    [
        "Express your answer as a fraction.",
        "Enter your answer in the form $(r, t)$.",
        r"Find the answer when $\boxed{3} = 2$.",
        r"What number fills the box in $3 + \boxed{} = 5$?",
        "Multiply your final answer by 100.",
        "Question: 1 + 1?\nAnswer:",
    ],
)
def test_ordinary_phrases_are_no_instruction(question):
    assert build(None, question) == [(f"<s>{question}\n\n{INSTRUCTION}", False)]


def test_every_real_question_gets_our_instruction(shared_data):
    sets = [read_problems(DataSettings(train=str(path))) for path in (shared_data / "sets").iterdir()]
    assert sets and not [p.question for problems in sets for p in problems if has_instruction(p.question)]


def numbered(count):
    return [Prompt(Problem(str(i), "Q", "1"), [i]) for i in range(count)]


def numbers(prompts):
    return [prompt.ids[0] for prompt in prompts]


@given(st.integers(0, 80).flatmap(lambda n: st.permutations(numbered(n))), st.integers(0, 9), st.integers())
def test_hold_out_is_a_partition_that_ignores_row_order(prompts, size, seed):
    train, validation = hold_out(prompts, size, seed)
    assert len(validation) == min(size, len(prompts) // 10)
    assert sorted(numbers(train + validation)) == list(range(len(prompts)))
    assert hold_out(numbered(len(prompts)), size, seed) == (train, validation)


@given(st.integers(1, 12), st.integers(0, 30), st.integers(0, 30), st.integers())
def test_draw_slices_one_stream_of_whole_epochs(size, position, count, seed):
    stream = draw(numbered(size), 0, 60 * size, seed)
    assert draw(numbered(size), position, count, seed) == stream[position : position + count]
    assert sorted(numbers(stream[position * size : (position + 1) * size])) == list(range(size))


@given(st.integers(0, 9), st.integers())
def test_problems_that_share_a_question_stay_on_one_side(size, seed):
    prompts = [Prompt(Problem(f"{i // 3}-{i}", "Q", "1"), [i // 3]) for i in range(90)]
    train, validation = hold_out(prompts, size, seed)
    assert len(validation) == size // 3 * 3 and not set(numbers(train)) & set(numbers(validation))


def test_seeds_and_epochs_differ():
    prompts = numbered(100)
    assert hold_out(prompts, 10, 0)[1] != hold_out(prompts, 10, 1)[1]
    assert draw(prompts, 100, 100, 0) != draw(prompts, 0, 100, 0) != draw(prompts, 0, 100, 1)
