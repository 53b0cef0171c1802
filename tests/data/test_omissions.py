"""Nothing is dropped from a row without a count and a reason, and no work is spent on what is dropped."""

import json

import pytest

from eagle import DataConfig, TargetConfig
from eagle.data.answers import answer, given_answers
from eagle.data.capture import capture
from eagle.data.conversations import Conversation, Rejects
from eagle.data.omissions import Omissions
from eagle.data.preview import preview
from eagle.data.writer import Writer
from eagle.decoding import Generation
from eagle.target.chat import Chat
from tests import tiny
from tests.chat_families import FAMILIES

# Ignores tools, and refuses one word.
PICKY = (
    "{% for m in messages %}{% if m.content == 'bad' %}{{ raise_exception('no bad words') }}{% endif %}"
    "<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
)
TOOLS = [{"name": "f"}]
CALLS = [{"function": {"name": "f", "arguments": {}}}]
NO_TOOLS = "row(s) have tools, which the chat template leaves out"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def talk(*texts, origin="row", tools=None):
    return Conversation(origin, [say(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)], tools)


@pytest.fixture(scope="module")
def picky():
    return tiny.target(tiny.model(num_hidden_layers=1), PICKY, compile=False)


def written(target, conversations, **settings):
    """The samples, what was counted, and the rejects."""
    writer, rejects = Writer(target, DataConfig(**{"max_new_tokens": 2} | settings), ()), Rejects()
    samples = writer.write(conversations, 0, False, rejects)
    return samples, dict(writer.omissions.counts), rejects.rows


@pytest.mark.parametrize("answers", ["keep", "rewrite"])
def test_ignored_tools_and_failed_turns_are_counted_for_the_rows_that_are_kept(picky, answers):
    rows = [
        talk("a", "b", "c", "d", tools=TOOLS),
        talk("a", "b", "bad", "c", "d", "e", tools=TOOLS),
        talk("a", "b"),
        talk("bad", "b", origin="last", tools=TOOLS),
    ]
    samples, counts, rejects = written(picky, rows, answers=answers)
    failed = "turn(s) were dropped at or after one that failed: the chat template refuses it: no bad words"
    assert counts == {NO_TOOLS: 2, failed: 2}
    assert rejects == [("last", "the chat template refuses it: no bad words")]
    assert len(samples) >= 3


def test_turns_past_the_length_limit_and_cut_samples_are_counted(picky):
    # A turn takes 6 tokens, so the second ends at 12, and the prompt of the third has 16.
    rows = [talk(*"abcdefgh"), talk("a", "b" * 20), talk(*"abcd")]
    samples, counts, _ = written(picky, rows, answers="keep", max_length=12)
    assert [len(sample.tokens) for sample in samples] == [12, 12, 12]
    assert counts == {"turn(s) were dropped past data.max_length=12": 2, "sample(s) were cut at data.max_length=12": 1}
    _, counts, _ = written(picky, [talk("a" * 7, None)], max_length=12, max_new_tokens=5)
    assert counts == {"sample(s) were cut at data.max_length=12": 1}


def test_a_missing_later_answer_and_a_shortened_text_are_counted(picky):
    _, counts, _ = written(picky, [talk("a", "b", "c", None, "e", "f")], answers="keep")
    ((reason, count),) = counts.items()
    assert count == 2 and "no answer to keep" in reason
    text = Conversation("row", [say("user", "a" * 50), say("assistant", None)], plain=True)
    _, counts, _ = written(picky, [text], max_length=40)
    assert counts == {"text(s) were cut to half of data.max_length=40, for the target to continue": 1}


SYSTEM, QUESTION, RESULT = say("system", "S"), say("user", "Why"), say("tool", "42")
REASONED = say("assistant", "blue", reasoning_content="so")
CALLING = say("assistant", "", tool_calls=CALLS)


@pytest.mark.parametrize(
    ("name", "messages", "tools", "phrase"),
    [
        ("qwen3", [SYSTEM, QUESTION, CALLING | {"content": "so"}, RESULT, REASONED], TOOLS, None),
        ("mistral", [SYSTEM, QUESTION, REASONED], TOOLS, None),
        ("r1", [SYSTEM, QUESTION, REASONED], None, None),
        ("r1", [QUESTION, REASONED], TOOLS, "have tools"),
        ("qwen3 without thinking", [QUESTION, REASONED], None, "have reasoning"),
        ("llama3", [QUESTION, CALLING | {"reasoning_content": "so"}], TOOLS, "have reasoning"),
        ("llama3", [QUESTION, CALLING | {"content": "so"}], TOOLS, "have text beside a tool call"),
        ("mistral", [SYSTEM, QUESTION, CALLING, RESULT, REASONED], TOOLS, "have a system message"),
        ("gemma", [QUESTION, SYSTEM, REASONED], None, "have a system message"),
        ("gemma", [QUESTION, CALLING], None, "written as <tool_call> text"),
    ],
)
def test_what_a_template_leaves_out_is_named_and_nothing_else_is(name, messages, tools, phrase):
    family = FAMILIES[name]
    chat = Chat(family.tokenizer(), family.end_tokens(), family.arguments)
    answers = given_answers(Conversation("row", messages, tools), chat)
    assert not any(turn.error for turn in answers.turns)
    assert [phrase in reason for reason in answers.left_out] == ([True] if phrase else [])


def test_counts_from_several_shards_add_up_in_one_warning(picky, caplog):
    writer, total = Writer(picky, DataConfig(answers="keep"), ()), Omissions()
    for origins in (["line 1", "line 2"], [], ["line 3"]):
        writer.write([talk("a", "b", origin=origin, tools=TOOLS) for origin in origins], 0, False, Rejects())
        total.merge(json.loads(json.dumps(writer.omissions.take())))
    total.warn()
    assert caplog.messages == [f"3 {NO_TOOLS} (first: line 1)"]


def test_preview_warns_with_the_count(picky, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("eagle.data.preview.load_target", lambda _: picky)
    row = {"messages": talk("a", "b").messages, "tools": TOOLS}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    preview(TargetConfig(), DataConfig(path=str(tmp_path / "rows.jsonl"), answers="keep"), 5)
    assert f"2 {NO_TOOLS} (first: rows.jsonl line 1)" in caplog.messages


def test_evaluation_warns_of_ignored_tools_and_turns_never_asked(picky, caplog):
    def generate(prompts, seeds):
        return [Generation(prompt, text="b") for prompt in prompts]

    (turns,) = answer([talk("a", None, "bad", None, "c", None, tools=TOOLS)], picky.chat, generate, 0)
    assert [turn.error for turn in turns] == [None, "the chat template refuses it: no bad words"]
    assert caplog.messages == [
        f"1 {NO_TOOLS} (first: row)",
        "1 turn(s) were not asked, since an earlier one failed (first: row)",
    ]


@pytest.fixture
def work(picky, monkeypatch):
    """Gives the renderings and the characters tokenised for one row of so many turns."""
    tokenizer, done = picky.chat.tokenizer, {}
    render, encode = tokenizer.apply_chat_template, tokenizer.encode

    def counting_render(messages, **settings):
        done["renderings"] += 1
        return render(messages, **settings)

    def counting_encode(text, **settings):
        done["characters"] += len(text)
        return encode(text, **settings)

    def measure(turns, **settings):
        done.update(renderings=0, characters=0)
        conversation = talk(*["abcdefgh"] * 2 * turns)
        Writer(picky, DataConfig(**settings), ()).most_tokens(conversation)
        written(picky, [conversation], **settings)
        return dict(done)

    picky.chat.prompt_ids([QUESTION])  # the first prompt also probes the template
    monkeypatch.setattr(tokenizer, "apply_chat_template", counting_render)
    monkeypatch.setattr(tokenizer, "encode", counting_encode)
    return measure


@pytest.mark.parametrize("answers", ["keep", "rewrite"])
def test_turns_that_cannot_be_kept_cost_nothing(work, answers):
    assert work(300, answers=answers, max_length=60) == work(30, answers=answers, max_length=60)


def test_four_times_the_kept_turns_take_four_times_the_renderings_and_tokenising(work):
    few, many = work(6, answers="keep"), work(24, answers="keep")
    assert many["renderings"] == 4 * few["renderings"]
    assert many["characters"] < 4.5 * few["characters"]


def test_capture_totals_the_counts_of_its_shards_and_says_how_it_read_the_columns(picky, tmp_path, caplog):
    rows = [{"messages": talk(f"q{n}", "b").messages, "tools": TOOLS, "id": n} for n in range(5)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = DataConfig(path=str(tmp_path / "rows.jsonl"), answers="keep", shard_rows=2, heldout=0)
    with caplog.at_level("INFO", "eagle"):
        capture(picky, data, [], tmp_path / "store")
    assert f"5 {NO_TOOLS} (first: rows.jsonl line 1)" in caplog.messages
    reading = f"Reading {data.path}: 'messages' as messages, 'tools' as tools; ignoring 'id'"
    assert caplog.messages.count(reading) == 1
