"""Held-out prompts stay out of training, and the rows that this costs are counted."""

import json
import random
from types import SimpleNamespace

import pytest

from eagle import DataConfig
from eagle.data.chunks import given_chunks, written_chunks
from eagle.data.conversations import Rejects, read_conversations, recognise


def chat(*turns, system="Be brief"):
    messages = [{"role": "system", "content": system}]
    for turn in turns:
        messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": "A"}]
    return messages


def user_turns(conversation):
    return [message["content"].strip() for message in conversation.messages if message["role"] == "user"]


@pytest.mark.parametrize("seed", range(5))
def test_no_held_out_first_prompt_is_trained_on_and_every_row_is_accounted_for(tmp_path, caplog, seed):
    rng = random.Random(seed)
    rows = []
    for _ in range(600):
        turns = [f"q{rng.randrange(200)}" + rng.choice(["", "\n"]) for _ in range(rng.randint(1, 3))]
        rows.append(chat(*turns, system=rng.choice(["Be brief", "Be kind"])))
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    caplog.set_level("INFO", "eagle")
    rejects = Rejects()
    data = DataConfig(path=str(tmp_path / "rows.json"), heldout=8)
    heldout, *shards = [conversations() for _, conversations in given_chunks(data, rejects)]

    firsts = {user_turns(conversation)[0] for conversation in heldout}
    every = list(read_conversations(data, Rejects()))
    expected = [conversation for conversation in every if firsts.isdisjoint(user_turns(conversation))]
    assert heldout
    assert [conversation for shard in shards for conversation in shard] == expected
    assert caplog.messages[-1].endswith(f"held-out prompt: {len(rows) - len(expected) - len(heldout)}")
    assert not rejects.rows


def test_rows_that_all_open_alike_are_all_trained_on_with_a_warning(tmp_path, caplog):
    (tmp_path / "rows.json").write_text(json.dumps([chat("Hello", f"q{n}") for n in range(20)]))
    chunks = given_chunks(DataConfig(path=str(tmp_path / "rows.json")), Rejects())
    assert [len(conversations()) for _, conversations in chunks] == [0, 20]
    assert "Nothing is held out" in caplog.text


def test_written_prompts_that_repeat_a_held_out_one_are_counted(caplog):
    def write(name, number, seed):
        return [recognise(name, text, {}) for text in (["a"] if name == "heldout" else ["a", "b"])]

    caplog.set_level("INFO", "eagle")
    writer = SimpleNamespace(data=DataConfig(heldout=1, shard_rows=2), prompts=write)
    chunks = [list(map(user_turns, conversations())) for _, conversations in written_chunks(writer, 4, 0)]
    assert chunks == [[["a"]], [["b"]], [["b"]]]
    assert caplog.messages[-1].endswith("held-out prompt: 2")
