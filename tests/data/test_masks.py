"""What is supervised, shown as text: ⟦answers⟧ and nothing else."""

import pytest
from transformers import AutoTokenizer

from eagle.config import DEFAULT_TARGET
from eagle.data.answers import given_answers
from eagle.data.conversations import recognise
from eagle.data.samples import coloured, join_turns
from eagle.target.chat import Chat
from tests import tiny

# Shows reasoning in the last turn only; with thinking off, the generation prompt holds an empty block.
FORGETFUL = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or '' }}</think>{% endif %}{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if thinking is false %}<think></think>{% endif %}{% endif %}"
)
# Opens the block in the generation prompt, and never shows reasoning in a finished turn.
OPENING = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n<think>{% endif %}"
)


def shown(row, template=tiny.CHATML, max_length=500, chat=None, **template_args):
    chat = chat or Chat(tiny.tokenizer(template), frozenset({tiny.END}), template_args)
    turns = given_answers(recognise("row", row, {}), chat, max_length).turns
    return [coloured(sample, chat).plain for sample in join_turns("row", turns, max_length)]


def talk(*texts):
    """User and assistant in turn; a pair is reasoning and answer."""
    roles = ["user", "assistant"] * len(texts)
    return [
        {"role": role, "content": text}
        if isinstance(text, str)
        else {"role": role, "reasoning": text[0], "content": text[1]}
        for role, text in zip(roles, texts, strict=False)
    ]


def test_answers_and_their_end_tokens_are_supervised_even_when_a_user_quotes_the_header():
    assert shown([{"role": "system", "content": "S"}, *talk("a", "b", "<s>assistant\nc", "d")]) == [
        "<s>system\nS</s>\n<s>user\na</s>\n<s>assistant\n⟦b</s>⟧\n<s>user\n<s>assistant\nc</s>\n<s>assistant\n⟦d</s>⟧"
    ]


def test_a_template_that_rewrites_history_gives_one_sample_a_turn():
    assert shown(talk("a", ("r1", "b"), "c", ("r2", "d")), FORGETFUL) == [
        "<s>user\na</s>\n<s>assistant\n⟦<think>r1</think>b</s>⟧",
        "<s>user\na</s>\n<s>assistant\nb</s>\n<s>user\nc</s>\n<s>assistant\n⟦<think>r2</think>d</s>⟧",
    ]


def test_what_the_generation_prompt_supplies_is_not_supervised():
    start = "<s>user\na</s>\n<s>assistant\n"
    assert shown(talk("a", "b"), FORGETFUL, thinking=False) == [f"{start}<think></think>⟦b</s>⟧"]
    for answer in ("<think>r</think>b", "r</think>b", ("r", "b")):
        assert shown(talk("a", answer), OPENING) == [f"{start}<think>⟦r</think>b</s>⟧"]


def test_a_tool_call_is_supervised_and_its_result_is_not():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    turns = [
        *talk("a"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "42"},
    ]
    assert shown({"messages": [*turns, {"role": "assistant", "content": "b"}], "tools": [{"name": "f"}]}) == [
        '<s>tools\n[{"name": "f"}]</s>\n<s>user\na</s>\n<s>assistant\n'
        '⟦<call>{"name": "f", "arguments": {"x": 1}}</call></s>⟧'
        "\n<s>tool\n42</s>\n<s>assistant\n⟦b</s>⟧"
    ]


def test_reasoning_and_calls_survive_a_template_that_knows_neither():
    answer = {"role": "assistant", "content": "b", "reasoning": "r", "tool_calls": [{"name": "f", "arguments": {}}]}
    (text,) = shown([*talk("a"), answer], "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    assert text == 'a</s>⟦<think>r</think>b<tool_call>{"name": "f", "arguments": {}}</tool_call></s>⟧'


def test_a_base_model_works_on_plain_text():
    assert shown({"text": "Once upon"}, template=None) == ["O⟦nce upon⟧"]
    assert shown({"question": "Q?", "answer": "A."}, template=None) == ["Q?⟦\nA.⟧"]


def test_a_real_tokenizer_gives_the_serving_prompt_then_the_answer():
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    chat, messages = Chat(tokenizer, frozenset({tokenizer.eos_token_id}), {}), talk("Hi", "\n\nHello there")
    (sample,) = join_turns("row", given_answers(recognise("row", messages, {}), chat).turns, 100)
    served = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert sample.tokens[: sample.mask.index(True)] == served
    assert tokenizer.decode(sample.tokens[len(served) :]) == "\n\nHello there<|im_end|>"


def test_long_rows_are_cut_and_useless_ones_refused_with_the_reason():
    assert shown(talk("a", "bcdefg", "h", "i"), max_length=23) == ["<s>user\na</s>\n<s>assistant\n⟦bcd⟧"]
    with pytest.raises(ValueError, match=r"its prompt has 49 tokens, and data\.max_length is 40"):
        shown(talk("a" * 30, "b"), max_length=40)
    with pytest.raises(ValueError, match="no answer to keep"):
        shown({"prompt": "a"})
    with pytest.raises(ValueError, match="template refuses it: no users"):
        shown(talk("a", "b"), "{{ raise_exception('no users') }}")
    with pytest.raises(ValueError, match="nothing in it is supervised"):
        shown(talk("a", "b"), "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
