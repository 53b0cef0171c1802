"""For every template, training ids are the ids that serving gives, then what the target would write."""

import functools
import random

import pytest

from eagle import Engine, TargetConfig
from eagle.data.answers import answer, given_answers
from eagle.data.conversations import Conversation
from eagle.data.samples import join_turns
from eagle.decoding import Generation
from eagle.serving.chat import ChatSession
from eagle.target import Target
from eagle.target.chat import Chat
from tests import tiny
from tests.chat_families import FAMILIES, WORDS

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat_of(name):
    family = FAMILIES[name]
    return Chat(family.tokenizer(), family.end_tokens(), family.arguments)


@functools.cache
def engine_of(name):
    family = FAMILIES[name]
    model = tiny.model(num_hidden_layers=1, vocab_size=len(family.tokenizer()), eos_token_id=list(family.end_tokens()))
    settings = TargetConfig(pack=False, compile=False, device="cpu", template_args=family.arguments)
    return Engine(Target(model, family.tokenizer(), settings))


def transformers_ids(name, messages, tools=None):
    family = FAMILIES[name]
    # Not every version of transformers fills the field that gpt-oss's template reads.
    messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
    encoded = family.tokenizer().apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, **family.arguments
    )
    return encoded["input_ids"]


def text_after(name, prompt, tokens):
    """Decoded with its prompt, so that a leading space shows."""
    decode = functools.partial(FAMILIES[name].tokenizer().decode, clean_up_tokenization_spaces=False)
    return decode(prompt + tokens)[len(decode(prompt)) :]


def random_conversation(rng, has_tools):
    def text():
        words = rng.choices(WORDS, k=rng.randint(1, 5))
        return "".join(word + rng.choice([" ", " ", "\n", "\r\n", "\n\n"]) for word in words).strip()

    def assistant(content, **fields):
        reasoning = {"reasoning_content": text()} if rng.random() < 0.5 else {}
        return say("assistant", content, **reasoning, **fields)

    tools = TOOLS if has_tools and rng.random() < 0.5 else None
    messages = [say("system", text())] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 3)):
        messages.append(say("user", rng.choice(["", " ", "\n"]) + text() + rng.choice(["", " ", "\r\n", " <"])))
        while tools and rng.random() < 0.4:
            messages += [assistant("", tool_calls=[CALL]), say("tool", text())]
        messages.append(assistant(text()))
    return Conversation("row", messages, tools)


def supervised(name, *messages):
    turns = given_answers(Conversation("row", list(messages)), chat_of(name)).turns
    return [turn.error or text_after(name, turn.prompt_ids, turn.token_ids) for turn in turns]


@pytest.mark.parametrize("name", FAMILIES)
def test_training_ids_are_the_serving_prompt_then_what_the_model_writes(name):
    family, engine, rng = FAMILIES[name], engine_of(name), random.Random(0)
    for _ in range(40):
        conversation = random_conversation(rng, family.has_tools)
        messages = conversation.messages
        slots = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        turns = given_answers(conversation, engine.target.chat).turns
        expected = []
        for slot, turn in zip(slots, turns, strict=True):
            history, given = messages[:slot], messages[slot]
            prompt = transformers_ids(name, history, conversation.tools)
            assert (turn.prompt_ids, turn.error) == (prompt, None)
            assert engine.encode(history) == transformers_ids(name, history)

            function = given["tool_calls"][0]["function"] if "tool_calls" in given else None
            text = family.writes(given["content"], given.get("reasoning_content", ""), function, history[-1]["role"])
            assert text_after(name, prompt, turn.token_ids) == text
            whole = family.tokenizer().encode(text_after(name, [], prompt) + text, add_special_tokens=False)
            if whole[: len(prompt)] == prompt:  # else a token spans the boundary, and only the text is fixed
                assert turn.token_ids == whole[len(prompt) :]
            expected += [prompt + turn.token_ids[:count] for count in range(1, len(turn.token_ids) + 1)]

        samples = join_turns("row", turns, 10_000)
        assert [s.tokens[: index + 1] for s in samples for index, flag in enumerate(s.mask) if flag] == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_the_targets_own_answers_return_as_history_in_rewriting_as_in_serving(name):
    family, engine = FAMILIES[name], engine_of(name)
    replies = [("the sky", "so, blue"), ("light", ""), ("done.", "42")]
    texts = [family.writes(content, reasoning, None, "user") for content, reasoning in replies]
    for end in family.ends:
        texts = [text.removesuffix(end) for text in texts]
    remaining = iter(texts)

    def generate(prompts, seeds):
        return [Generation(prompt, text=next(remaining)) for prompt in prompts]

    questions = [say("user", text) for text in ("Why", "because", "is")]
    messages = [message for question in questions for message in (question, say("assistant", None))]
    (turns,) = answer([Conversation("row", messages)], engine.target.chat, generate, 0)

    sent, accepted = [], []  # what a client sends back, and the same in a form that the template accepts
    for question, text, (content, _), turn in zip(questions, texts, replies, turns, strict=True):
        assert turn.prompt_ids == engine.encode([*sent, question]) == transformers_ids(name, [*accepted, question])
        sent += [question, say("assistant", text)]
        accepted += [question, say("assistant", content if name == "gpt-oss" else text)]


@pytest.mark.parametrize(
    ("written", "content"),
    [
        ("<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>bl", "bl"),
        ("<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>", ""),
        ("<|channel|>analysis<|message|>cut short", ""),
        ("<|channel|>anal", ""),
        ("<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>fin", ""),
        ("<|channel|>commentary<|message|>plan<|end|><|start|>assistant<|channel|>final<|message|>blue", "blue"),
    ],
)
def test_an_answer_with_channels_is_history_wherever_it_was_cut(written, content):
    first, second = say("user", "Why"), say("user", "so")
    expected = transformers_ids("gpt-oss", [first, say("assistant", content), second])
    assert engine_of("gpt-oss").encode([first, say("assistant", written), second]) == expected


def test_terminal_chat_goes_on_after_an_answer_with_channels(monkeypatch):
    engine, prompts = engine_of("gpt-oss"), []
    written = FAMILIES["gpt-oss"].writes("blue", "so", None, "user")
    tokens = FAMILIES["gpt-oss"].tokenizer().encode(written)
    update = next(iter(engine.stream([1], max_new_tokens=1)))
    update.generation = Generation([], tokens, engine.target.chat.decode(tokens))

    def stream(prompt, **settings):
        prompts.append(prompt)
        return [update]

    monkeypatch.setattr(engine, "stream", stream)
    terminal = ChatSession(engine)
    terminal.say("Why")
    terminal.say("is")
    assert prompts[1] == transformers_ids("gpt-oss", [say("user", "Why"), say("assistant", "blue"), say("user", "is")])


@pytest.mark.parametrize(
    "given",
    [
        say("assistant", "blue", reasoning_content="so"),
        say("assistant", "<think>\nso\n</think>\n\nblue"),
        say("assistant", "so\n</think>\n\nblue"),
    ],
)
def test_reasoning_is_opened_once_however_the_row_gives_it(given):
    assert supervised("r1", say("user", "Why"), given) == ["so\n</think>\n\nblue<｜end｜>"]
    assert supervised("qwen3", say("user", "Why"), given) == ["<think>\nso\n</think>\n\nblue<|im_end|>"]
    assert supervised("qwen3 without thinking", say("user", "Why"), given) == ["blue<|im_end|>"]


def test_a_given_answer_in_the_models_own_form_is_trained_as_it_stands():
    channels = {"analysis": "so", "commentary": "the sky", "final": "blue"}
    text = "<|end|><|start|>assistant".join(f"<|channel|>{name}<|message|>{text}" for name, text in channels.items())
    assert supervised("gpt-oss", *[say("user", "Why"), say("assistant", text)] * 2) == [f"{text}<|return|>"] * 2


def test_a_system_turn_does_not_change_the_supervised_answer():
    turns = [say("user", "Why"), say("assistant", "the sky"), say("user", "so"), say("assistant", "blue")]
    assert supervised("mistral", *turns) == [" the sky</s>", " blue</s>"]
    assert supervised("mistral", say("system", "light"), *turns) == [" the sky</s>", " blue</s>"]


def test_a_call_that_the_template_would_drop_fails_with_the_reason():
    two_calls = say("assistant", "", tool_calls=[CALL, CALL])
    assert supervised("llama3", say("user", "Why"), two_calls) == ["the chat template leaves out a tool call"]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}", 'add{"a": 1}</s>'),
        ("{% if not m.content is string %}{{ m.tool_calls[0].function.name }}{% endif %}", "add</s>"),
        ("{# tool_calls #}", '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call></s>'),
    ],
    ids=["arguments as text", "no content", "named but never shown"],
)
def test_a_call_is_given_in_the_form_that_the_template_shows(calls, expected):
    template = "{% for m in messages %}{{ m.content or '' }}" + calls + "</s>{% endfor %}"
    chat = Chat(tiny.tokenizer(template), frozenset({tiny.END}), {})
    conversation = Conversation("row", [say("user", "Why"), say("assistant", "", tool_calls=[CALL])])
    (turn,) = given_answers(conversation, chat).turns
    assert chat.tokenizer.decode(turn.token_ids) == expected


@pytest.mark.parametrize(
    ("template", "content", "expected"),
    [
        # "t" and "he" would merge, and a fresh start would add a prefix space.
        ("{% for m in messages %}{{ m.content }}{{ ' t' if loop.first else '</s>' }}{% endfor %}", "he", "he</s>"),
        (
            "{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ '\n</s>' * (messages | length - 1) }}",
            "a",
            "a</s>",
        ),
    ],
    ids=["a token spans the boundary", "a second end token"],
)
def test_the_answer_is_no_more_than_the_target_would_write(template, content, expected):
    family = FAMILIES["mistral"]
    chat = Chat(family.tokenizer(), family.end_tokens(), {"chat_template": template})
    (turn,) = given_answers(Conversation("row", [say("user", "Why"), say("assistant", content)]), chat).turns
    assert text_after("mistral", turn.prompt_ids, turn.token_ids) == expected


def test_a_blank_answer_in_a_served_history_is_kept_as_it_is():
    messages = [say("user", "Why"), say("assistant", " \n"), say("user", "so")]
    assert engine_of("r1").encode(messages) == transformers_ids("r1", messages)
