"""Every way of saving the same conversations gives the same messages."""

import gzip
import hashlib
import json
import logging
import random

import datasets
import pytest

from eagle import DataConfig
from eagle.data.conversations import Rejects, read_conversations
from eagle.data.formats import read_file
from eagle.data.mixing import check_sources, read_mix
from eagle.data.sources import digest

PAIRS = [('Say "héllo",\nplease; 日本', "Héllo"), ("007", "NA")]
EXPECTED = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}] for question, answer in PAIRS
]
LAYOUTS = {
    "openai": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "parts": lambda q, a: {
        "messages": [
            {"role": "User", "content": [{"type": "text", "text": q}]},
            {"role": " ASSISTANT", "content": a},
        ]
    },
    "sharegpt": lambda q, a: {"id": 1, "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "mixed schemas": lambda q, a: {"conversations": [{"from": "Human", "value": q}, {"role": "bot", "content": a}]},
    "bare list": lambda q, a: [{"role": "user", "content": q}, {"role": "assistant", "content": a}],
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "question": lambda q, a: {"Question ": q, "ANSWER": a},
    "input and output": lambda q, a: {"input": q, "output": a},
    "prompt messages": lambda q, a: {
        "prompt": [{"role": "user", "content": q}],
        "completion": [{"role": "assistant", "content": a}],
    },
}
ROWS = [LAYOUTS["question"](*pair) for pair in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'question{0}answer\n"Say ""héllo"",\nplease; 日本"{0}Héllo\n007{0}NA\n'
PACKED = gzip.compress(LINES.encode(), mtime=0)
FILES = {
    "bom.jsonl": b"\xef\xbb\xbf" + LINES.encode(),
    "crlf and blanks.JSONL": ("\r\n" + LINES.replace("\n", "\r\n  \r\n")).encode(),
    "no final newline [1].ndjson": LINES.strip().encode(),
    "packed.jsonl.gz": PACKED,
    "array.json": b"\xef\xbb\xbf" + json.dumps(ROWS, indent=2).encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "lines.json": LINES.encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "comma.csv": TABLE.format(",").encode(),
    "excel.csv": b"\xef\xbb\xbf" + (TABLE.format(";") + ";\n\n").replace("\n", "\r\n").encode(),
    "titled.csv": ("sep=;\nMy chats, 2nd try\n\n" + TABLE.format(";")).encode(),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)).encode(),
    "tabs.tsv": TABLE.format("\t").encode(),
}


def read(path, **settings):
    rejects = Rejects()
    return list(read_conversations(DataConfig(path=str(path), **settings), rejects)), rejects.rows


def messages(path, **settings):
    conversations, rejects = read(path, **settings)
    assert not rejects
    return [conversation.messages for conversation in conversations]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_row_layouts_are_recognised(tmp_path, layout):
    assert messages(write(tmp_path / "rows.jsonl", [LAYOUTS[layout](*pair) for pair in PAIRS])) == EXPECTED


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert messages(tmp_path / name) == EXPECTED


def test_parquet_folders_and_data_sets_with_splits_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    table = datasets.Dataset.from_list([LAYOUTS["sharegpt"](*pair) for pair in PAIRS])
    table.to_parquet(tmp_path / "set" / "train.parquet")
    table.select([1]).to_parquet(tmp_path / "set" / "test.parquet")
    (tmp_path / "set" / "README.txt").write_text("not data")
    datasets.DatasetDict(train=table, test=table.select([1])).save_to_disk(tmp_path / "saved")
    assert messages(tmp_path / "set" / "train.parquet") == messages(tmp_path / "saved") == EXPECTED
    for streaming in (True, False):
        assert messages(tmp_path / "set", split="test", streaming=streaming) == EXPECTED[1:]
    with pytest.raises(ValueError, match=r"no split 'dev'; set data\.split to one of"):
        read(tmp_path / "saved", split="dev")

    (tmp_path / "folder" / "deeper").mkdir(parents=True)
    write(tmp_path / "folder" / "a.jsonl", ROWS[:1])
    (tmp_path / "folder" / "deeper" / "b.csv").write_text("prompt,response\n007,NA\n")
    assert messages(tmp_path / "folder") == EXPECTED


def test_a_folder_with_splits_never_mixes_its_test_rows_in_silently(tmp_path):
    write(tmp_path / "train.jsonl", ROWS[:1])
    write(tmp_path / "test.jsonl", ROWS[1:])
    with pytest.raises(ValueError, match=r"data\.split"):
        read(tmp_path)


def test_prompts_without_answers_leave_a_slot_for_each(tmp_path):
    ask, slot = (lambda text: {"role": "user", "content": text}), {"role": "assistant", "content": None}
    (tmp_path / "bare.txt").write_text("\ufeffOne\r\n\r\nTwo, too\n")
    assert messages(tmp_path / "bare.txt") == [[ask("One"), slot], [ask("Two, too"), slot]]
    bench = write(tmp_path / "bench.jsonl", [{"question_id": 1, "category": "maths", "turns": ["a", "b"]}, "bare"])
    assert messages(bench) == [[ask("a"), slot, ask("b"), slot], [ask("bare"), slot]]
    assert messages(bench, turns=1, limit=1) == [[ask("a"), slot]]
    assert read(bench)[0][0].category == "maths"
    alpaca = write(tmp_path / "alpaca.jsonl", [{"system": "Be brief", "instruction": "Add", "input": "1 and 2"}])
    assert messages(alpaca) == [[{"role": "system", "content": "Be brief"}, ask("Add\n\n1 and 2"), slot]]


def test_other_columns_can_be_named(tmp_path):
    path = write(tmp_path / "rows.jsonl", [{"Frage": q, "Antwort": a, "messages": "decoy"} for q, a in PAIRS])
    assert messages(path, columns={"prompt": "Frage", "answer": "Antwort"}) == EXPECTED
    assert "no column 'Fraeg'" in read(path, columns={"prompt": "Fraeg"})[1][0][1]
    with pytest.raises(ValueError, match="unknown key 'promt'"):
        read(path, columns={"promt": "Frage"})


def test_each_rejected_row_is_reported_with_its_line_and_reason(tmp_path):
    def chat(*roles):
        return json.dumps({"messages": [{"role": role, "content": "x"} for role in roles]})

    image = json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})
    lines = [chat("user"), "", '{"messages": [', chat("narrator"), chat("assistant", "user"), '{"a": 1}', "7", image]
    (tmp_path / "rows.jsonl").write_text("\n".join([*lines, '{"prompt": "\\ud800"}', '{"turns": [" "]}', chat("user")]))
    conversations, rejects = read(tmp_path / "rows.jsonl")
    assert [conversation.origin for conversation in conversations] == ["rows.jsonl line 1", "rows.jsonl line 11"]
    reasons = [
        "not valid JSON",
        "unknown role 'narrator'",
        "does not open with the user",
        "in a column (a)",
    ]
    reasons += ["must be an object", "'image_url' is not text", "surrogates", "empty"]
    for number, (reason, (origin, found)) in enumerate(zip(reasons, rejects, strict=True), 3):
        assert origin == f"rows.jsonl line {number}"
        assert reason in found


def test_a_table_row_with_too_few_or_too_many_cells_is_rejected(tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer,notes\na,b\nalone\nwell, then,b,c\n")
    conversations, rejects = read(tmp_path / "rows.csv")
    assert [conversation.origin for conversation in conversations] == ["rows.csv row 2"]
    assert rejects == [
        ("rows.csv row 3", "it has only 1 of 2 cells"),
        ("rows.csv row 4", "it has more cells than columns; quote text that has ','"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wide.jsonl", LINES.encode("utf-16"), "is not UTF-8"),
        ("latin.csv", "prompt\ncafé\n".encode("latin-1"), "is not UTF-8"),
        ("open.csv", b'prompt\na\n"b\nc\n', "a quotation mark in row 3 is unclosed"),
        ("twice.csv", b"prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("cut.json", b'[{"prompt": "a"},', "cannot be read"),
        ("fake.parquet", b"nothing", "cannot be read"),
        ("cut.jsonl.gz", PACKED[:-30], "is cut short or damaged"),
        ("cut.csv.gz", gzip.compress(TABLE.format(",").encode())[:-12], "is cut short or damaged"),
        ("flipped.jsonl.gz", PACKED[:10] + b"\xff" + PACKED[11:], "is cut short or damaged"),
        ("checksum.jsonl.gz", PACKED[:-8] + bytes(8), "cannot be read: CRC check failed"),
        ("deep.json", b"[" * 100_000, "cannot be read"),
        ("sheet.xlsx", b"PK", "a file of a known kind"),
        ("missing.jsonl", None, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_a_damaged_parquet_file_is_refused_in_one_line_and_nothing_is_logged(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("datasets"), "propagate", True)
    rng = random.Random(0)
    datasets.Dataset.from_dict({"prompt": [str(rng.random()) for _ in range(99)]}).to_parquet(tmp_path / "a.parquet")
    whole = (tmp_path / "a.parquet").read_bytes()
    for damaged in (whole[:-40], whole[:4] + bytes(200) + whole[204:]):
        (tmp_path / "a.parquet").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"a\.parquet cannot be read: [^\n]+\Z"):
            check_sources(DataConfig(path=str(tmp_path / "a.parquet")))
    assert not caplog.records


def test_line_ends_of_a_file_are_not_text_but_those_inside_a_json_string_are(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "a\\r\\nb"}\r\n{"prompt": "c"}\r{"prompt": "d"}\r\n')
    rows = [row for _, row in read_file(tmp_path / "rows.jsonl", ())]
    assert rows == [{"prompt": "a\r\nb"}, {"prompt": "c"}, {"prompt": "d"}]


def test_the_digest_is_that_of_the_data_files_in_order(tmp_path):
    (tmp_path / "deeper").mkdir()
    for name in ("b.jsonl", "deeper/a.txt", ".hidden.jsonl", "README.txt", "notes.md"):
        (tmp_path / name).write_text(name)
    hashes = hashlib.blake2b(b"b.jsonl").digest() + hashlib.blake2b(b"deeper/a.txt").digest()
    assert digest(DataConfig(path=str(tmp_path))) == hashlib.blake2b(hashes, digest_size=8).hexdigest()


def test_a_mix_keeps_its_weights_and_reads_every_source_to_its_end(tmp_path):
    paths = [
        str(write(tmp_path / f"{name}.jsonl", [f"{name}{n}" for n in range(size)]))
        for name, size in (("a", 30), ("b", 4))
    ]
    mixed = read_mix(DataConfig(mix=[{"path": paths[0], "weight": 3}, {"path": paths[1]}]), Rejects())
    texts = [conversation.messages[0]["content"] for conversation in mixed]
    assert [text for text in texts if text[0] == "a"] == [f"a{n}" for n in range(30)]
    assert [text for text in texts if text[0] == "b"] == [f"b{n % 4}" for n in range(10)]
    assert sum(text[0] == "b" for text in texts[:12]) == 3
    with pytest.raises(ValueError, match="needs a path and a weight above 0"):
        read_mix(DataConfig(mix=[{"path": paths[0], "weight": 0}]), Rejects())
