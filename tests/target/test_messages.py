import pytest

from eagle import Engine
from eagle.target.messages import read_message, text_of


def nested(depth):
    value = "a"
    for _ in range(depth):
        value = [value]
    return value


def calling(arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def test_line_ends_reach_the_target_untouched(target):
    messages = [{"role": "user", "content": "a\r\nb\rc"}]
    expected = target.chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Engine(target).encode(messages) == expected


def test_text_parts_are_joined_with_a_newline():
    parts = [{"type": "text", "text": "first"}, {"type": "text", "text": "second"}]
    assert read_message({"role": "user", "content": parts})["content"] == "first\nsecond"


@pytest.mark.parametrize("name", ["gpt", "chatgpt", "bing", "Bard", "gpt4", "GPT-4"])
def test_sharegpts_names_for_the_assistant_are_known(name):
    assert read_message({"from": name, "value": "a"}) == {"role": "assistant", "content": "a"}


@pytest.mark.parametrize("depth", [500, 5000])
def test_deep_nesting_is_a_value_error(target, depth):
    deep, question = nested(depth), {"role": "user", "content": "a"}
    for message in (
        {"role": "user", "content": deep},
        {"role": "tool", "content": {"result": deep}},
        {"role": deep, "content": "a"},
        calling({"x": deep}),
        calling("[" * depth + "]" * depth),
    ):
        with pytest.raises(ValueError, match="nested more than 100 deep"):
            Engine(target).encode([question, message])
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        text_of(deep)
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        target.chat.prompt_ids([question], [{"parameters": deep}])


def test_half_a_surrogate_pair_in_a_tool_call_is_a_value_error(target):
    with pytest.raises(ValueError, match="surrogates not allowed"):
        Engine(target).encode([{"role": "user", "content": "a"}, calling('{"x": "\\ud800"}')])
