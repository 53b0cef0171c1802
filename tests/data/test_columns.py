"""A file has one reading, which is reported, or it is refused."""

import csv
import json
import random
import re
from dataclasses import replace

import datasets
import pytest

from eagle import DataConfig, PromptsConfig
from eagle.data.conversations import Rejects, read_conversations
from eagle.data.mixing import check_sources, describe_sources
from eagle.evaluation.prompts import Prompts

NAN = float("nan")
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


def save(path, rows, **settings):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, list(rows[0]))
            table.writeheader()
            table.writerows(rows)
    elif path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return DataConfig(path=str(path), **settings)


def read(data):
    """The contents of each conversation's messages, and the reason for each reject."""
    rejects = Rejects()
    contents = [[message["content"] for message in found.messages] for found in read_conversations(data, rejects)]
    return contents, [reason for _, reason in rejects.rows]


KNOWN = {
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, ["Q\n\nI", "A"]),
    "alpaca with text": ({"instruction": "Q", "input": "", "output": "A", "text": "### Q ### A"}, ["Q", "A"]),
    "dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, ["Q\n\nC", "A"]),
    "ultrachat": ({"prompt": "Q", "prompt_id": "f0", "messages": CHAT}, ["Q", "A"]),
    "openr1": ({"problem": "Q", "solution": "S", "answer": "4", "messages": CHAT}, ["Q", "A"]),
    "mt-bench": ({"question_id": 1, "turns": ["Q", "R"], "reference": ["A", "B"]}, ["Q", None, "R", None]),
    "self-instruct": ({"instruction": "Q", "instances": [{"input": "I", "output": "A"}]}, ["Q\n\nI", "A"]),
    "openorca": ({"id": "t0.1", "system_prompt": "S", "question": "Q", "response": "A"}, ["S", "Q", "A"]),
    "pair": ({"topic": "some words", "user": "Q", "assistant": "A"}, ["Q", "A"]),
    "pair with text": ({"user": "Q", "assistant": "A", "text": "<u>Q<a>A"}, ["Q", "A"]),
    "user and response": ({"date": "1 May", "score": 5, "user": "Q", "response": "A"}, ["Q", "A"]),
    "who asked": ({"user": "alice", "prompt": "Q", "completion": "A"}, ["Q", "A"]),
    "persona": ({"role": "teacher", "prompt": "Q"}, ["Q", None]),
    "math": ({"problem": "Q", "solution": "So it is 4", "answer": "4"}, ["Q", "So it is 4"]),
    "an unused column": ({"question": "Q", "answer": "", "response": "A"}, ["Q", "A"]),
    "json as an answer": ({"query": "Q", "output": '[{"name": "f"}]'}, ["Q", '[{"name": "f"}]']),
    "json as a prompt": ({"prompt": '["a", "b"]', "answer": 0}, ['["a", "b"]', "0"]),
    "lists of one": ({"prompt": ["Q"], "answer": ["A"]}, ["Q", "A"]),
    "system twice": ({"system": "S", "messages": [{"role": "system", "content": "S"}, *CHAT]}, ["S", "Q", "A"]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_well_known_layouts_need_no_settings(tmp_path, name):
    row, expected = KNOWN[name]
    assert read(save(tmp_path / "rows.jsonl", [row])) == ([expected], [])


# A row, and the contents under each setting that its refusal offers.
AMBIGUOUS = [
    (
        {"date": "2024-05-01", "user": "alice", "message": "Q", "response": "A"},
        {"prompt=user": ["alice", "A"], "prompt=message": ["Q", "A"]},
    ),
    ({"user": "alice", "text": "Q"}, {"prompt=user": ["alice", None], "prompt=text": ["Q", None]}),
    ({"user": "alice", "frage": "Q", "answer": "A"}, {"prompt=user": ["alice", "A"], "prompt=frage": ["Q", "A"]}),
    ({"prompt": "P", "user": "Q", "assistant": "A"}, {"prompt=prompt": ["P", "A"], "prompt=user": ["Q", "A"]}),
    ({"instruction": "I", "question": "Q"}, {"prompt=instruction": ["I", None], "prompt=question": ["Q", None]}),
    ({"query": "Q", "answer": "4", "response": "A"}, {"answer=answer": ["Q", "4"], "answer=response": ["Q", "A"]}),
    ({"text": "T", "response": "A"}, {"text=text": ["T", None], "prompt=text": ["T", "A"]}),
    ({"text": "T", "content": "C"}, {"text=text": ["T", None], "text=content": ["C", None]}),
    (
        {"prompt": "Q", "text": "T"},
        {
            "prompt=prompt": ["Q", None],
            "prompt=text": ["T", None],
            "input=text": ["Q\n\nT", None],
            "answer=text": ["Q", "T"],
        },
    ),
    (
        {"question": "Q", "input": "I", "context": "C"},
        {"input=input": ["Q\n\nI", None], "input=context": ["Q\n\nC", None]},
    ),
    ({"speaker": "agent", "text": "T"}, {"prompt=text": ["T", None]}),
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(("row", "readings"), AMBIGUOUS, ids=[",".join(row) for row, _ in AMBIGUOUS])
def test_an_ambiguous_file_is_refused_with_a_setting_for_each_reading(tmp_path, suffix, row, readings):
    data = save(tmp_path / f"rows.{suffix}", [row])
    with pytest.raises(ValueError, match=f"rows.{suffix} has the columns {', '.join(row)}: ") as refusal:
        check_sources(data)
    assert re.findall(r"data\.columns\.(\w+=[a-z]+)", str(refusal.value)) == list(readings)
    for setting, expected in readings.items():
        assert read(replace(data, columns=dict([setting.split("=")]))) == ([expected], [])


def test_a_refusal_comes_from_any_file_of_a_folder_or_mix_and_logs_nothing(tmp_path, caplog):
    caplog.set_level("INFO")
    good = save(tmp_path / "a.jsonl", [7, *[{"prompt": "Q"}] * 1500])
    bad = save(tmp_path / "b.jsonl", [{"user": "alice", "text": "Q"}])
    with pytest.raises(ValueError, match=r"b\.jsonl has the columns user, text"):
        check_sources(DataConfig(path=str(tmp_path)))
    with pytest.raises(ValueError, match=r"b\.jsonl has the columns user, text.*data\.mix"):
        check_sources(DataConfig(mix=[{"path": good.path}, {"path": bad.path}]))
    with pytest.raises(ValueError, match=r"prompts\.columns\.prompt=text"):
        Prompts.read(PromptsConfig(str(tmp_path)))
    with pytest.raises(ValueError, match=r"no usable rows: b\.jsonl line 1: it has no column 'Frage'"):
        check_sources(replace(bad, columns={"prompt": "Frage"}))
    assert not caplog.records


def test_the_reading_of_each_source_is_told_in_a_line(tmp_path):
    alpaca = save(tmp_path / "a.jsonl", [{"id": 1, "instruction": "Q", "input": "", "output": "A", "text": "Q A"}] * 2)
    joined = save(tmp_path / "b.jsonl", [{"question": "Q"}, {"messages": CHAT}, 7])
    assert describe_sources(DataConfig(mix=[{"path": alpaca.path}, {"path": joined.path}])) == [
        f"Reading {alpaca.path}: 'instruction' as prompt, 'input' as input, 'output' as answer; ignoring 'id', 'text'",
        f"Reading {joined.path}: 'question' as prompt. In other rows: 'messages' as messages",
    ]
    assert "'messages' as messages. Rejected 1 of 3 rows" in Prompts.read(PromptsConfig(joined.path)).reading
    built_in = Prompts.read(PromptsConfig()).reading
    assert built_in == "Reading the built-in prompts: 'prompt' as prompt, 'category' as category"


@pytest.mark.parametrize("seed", range(10))
def test_an_empty_cell_never_changes_what_another_column_means(tmp_path, seed):
    rng = random.Random(seed)
    rows, expected = [], []
    for number in range(30):
        row = {"instruction": f"Q{number}", "input": f"I{number}", "output": f"A{number}", "text": f"Q{number} A"}
        kept = dict(row)
        for name in rng.sample(list(row), rng.randrange(3) if number else 0):
            del kept[name]
            row[name] = rng.choice(["", " ", None, NAN, []])
            if rng.random() < 0.3:
                del row[name]
        rows.append(row)
        if "instruction" in kept:
            prompt = "\n\n".join(kept[name] for name in ("instruction", "input") if name in kept)
            expected.append([prompt, kept.get("output")])
    rejects = ["its 'instruction' is empty"] * (len(rows) - len(expected))
    assert read(save(tmp_path / "rows.jsonl", rows[::-1])) == (expected[::-1], rejects)


def test_a_column_that_fills_only_late_in_a_file_is_still_read(tmp_path):
    rows = [{"instruction": "Q", "input": ""}] * 1200 + [{"instruction": "Q", "input": "I"}, {"input": "I"}]
    contents, rejects = read(save(tmp_path / "rows.jsonl", rows))
    assert (contents[-1], rejects) == (["Q\n\nI", None], ["its 'instruction' is empty"])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_missing_value_of_pandas_is_no_text(tmp_path, suffix):
    row = {"system": NAN, "instruction": "Q", "input": NAN, "output": None}
    assert read(save(tmp_path / f"rows.{suffix}", [row])) == ([["Q", None]], [])


@pytest.mark.parametrize("value", [["first", "second"], {"0": "first"}, [["first", "second"]]])
@pytest.mark.parametrize("column", ["prompt", "input", "answer", "system", "text"])
def test_a_list_or_object_is_never_joined_into_one_text(tmp_path, column, value):
    row = {"text": value} if column == "text" else {"prompt": "Q", column: value}
    contents, (reason,) = read(save(tmp_path / "rows.jsonl", [row]))
    assert not contents
    assert re.match(f"its {column}.* is (a list|an object)", reason)


def test_a_list_of_prompts_can_be_named_as_turns(tmp_path):
    rows = [{"prompt": ["first", "second"], "answer": answers} for answers in (["A", NAN], "A")]
    data = save(tmp_path / "rows.jsonl", rows)
    assert "data.columns.turns=" in read(data)[1][0]
    assert read(replace(data, columns={"turns": "prompt", "answer": "answer"})) == (
        [["first", "A", "second", None]],
        ["it has 2 turns and 1 answers"],
    )


MESSAGES = [(1, "system", "S"), (1, "user", "Q"), (1, "assistant", "A"), (2, "human", "R"), (2, "gpt", "B")]


def message_rows(names, messages=MESSAGES):
    return [dict(zip(names, message, strict=True)) for message in messages]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("names", [("conversation_id", "role", "content"), ("Chat ID", "from", "value")])
def test_messages_one_a_row_are_grouped_by_their_conversation(tmp_path, suffix, names):
    data = save(tmp_path / f"rows.{suffix}", message_rows(names))
    found = read_conversations(data, Rejects())
    assert [[(message["role"], message["content"]) for message in each.messages] for each in found] == [
        [("system", "S"), ("user", "Q"), ("assistant", "A")],
        [("user", "R"), ("assistant", "B")],
    ]


@pytest.mark.parametrize("columns", [{}, {"prompt": "content"}, {"text": "content"}])
def test_messages_one_a_row_are_refused_until_their_conversation_is_named(tmp_path, columns):
    data = save(tmp_path / "rows.csv", message_rows(("n", "role", "content")), columns=columns)
    with pytest.raises(ValueError, match=r"one message a row.*data\.columns\.conversation_id=NAME"):
        check_sources(data)
    assert read(replace(data, columns=columns | {"conversation_id": "n"})) == ([["S", "Q", "A"], ["R", "B"]], [])


def test_an_answer_far_down_a_file_of_user_messages_is_no_prompt(tmp_path):
    contents, rejects = read(save(tmp_path / "rows.jsonl", [CHAT[0]] * 1100 + [CHAT[1]]))
    assert (contents, len(rejects)) == ([["Q", None]] * 1100, 1)


def test_a_conversation_that_comes_back_is_refused(tmp_path):
    rows = message_rows(("chat_id", "role", "content"), [*MESSAGES, (1, "user", "more")])
    with pytest.raises(ValueError, match=r"conversation '1' again at rows\.jsonl line 6.*sort the rows"):
        check_sources(save(tmp_path / "rows.jsonl", rows))


def test_a_conversation_that_may_have_lost_a_message_is_rejected(tmp_path):
    rows = message_rows(("chat_id", "role", "content"), [*MESSAGES, (3, "user", "T")])
    lost = "it may lack a message, since rows.jsonl line {} cannot be read"
    inside = read(save(tmp_path / "rows.jsonl", [rows[0], rows[1] | {"chat_id": None}, *rows[2:]]))
    assert inside == ([["R", "B"], ["T", None]], ["its 'chat_id' is empty", lost.format(2)])
    between = read(save(tmp_path / "rows.jsonl", [*rows[:3], 7, *rows[3:]]))
    assert (between[0], between[1][1:]) == ([["T", None]], [lost.format(4)] * 2)
