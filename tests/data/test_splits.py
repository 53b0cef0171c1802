"""`split` takes the rows that `datasets` would."""

import json

import datasets
import pytest

from eagle import DataConfig
from eagle.data.conversations import Rejects, read_conversations
from eagle.data.mixing import check_sources

SPECS = [
    "test",
    "all",
    "train[:2]",
    "train[:10%]",
    "train[-3:]",
    "train[9:14]",
    "test+train",
    "train[50%:]+test[:-1]",
]
LAYOUTS = {
    "names": {"train-1.jsonl": 12, "train-2.jsonl": 13, "test.jsonl": 4},
    "subfolders": {"train/a.jsonl": 12, "train/b.jsonl": 13, "eval/train.jsonl": 4},
    "shards": {"data/train-00000-of-00001.jsonl": 25, "data/test-00000-of-00001.jsonl": 4},
}
CARD = """---
configs:
- {config_name: one, data_files: [{split: train, path: a.jsonl}]}
- {config_name: two, data_files: [{split: train, path: b.jsonl}, {split: hard, path: c.jsonl}]}
---
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def make_folder(folder, sizes):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps({"prompt": f"{name} {n}"}) + "\n" for n in range(size)))
    return str(folder)


def prompts(path, **settings):
    found = read_conversations(DataConfig(path=str(path), **settings), Rejects())
    return [conversation.messages[0]["content"] for conversation in found]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_of_a_folder_or_saved_set_has_the_rows_that_datasets_gives(tmp_path, layout):
    folder = make_folder(tmp_path / "set", LAYOUTS[layout])
    datasets.load_dataset(folder).save_to_disk(tmp_path / "saved")
    for spec in SPECS:
        expected = list(datasets.load_dataset(folder, split=spec)["prompt"])
        assert prompts(folder, split=spec) == expected, spec
        assert prompts(tmp_path / "saved", split=spec) == expected, spec


@pytest.mark.parametrize("streaming", [True, False])
def test_a_split_of_a_hub_set_has_the_rows_that_datasets_gives(tmp_path, monkeypatch, streaming):
    folder, load = make_folder(tmp_path / "set", LAYOUTS["names"]), datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *rest, **named: load(folder, *rest, **named))
    for spec in SPECS:
        assert prompts("lab/set", split=spec, streaming=streaming) == list(load(folder, split=spec)["prompt"]), spec


def test_a_card_names_the_subsets_and_splits_of_its_folder(tmp_path):
    folder = make_folder(tmp_path / "set", {"a.jsonl": 1, "b.jsonl": 1, "c.jsonl": 2})
    (tmp_path / "set" / "README.md").write_text(CARD)
    assert prompts(folder, subset="one") == ["a.jsonl 0"]
    assert prompts(folder, subset="two", split="hard[1:]+train") == ["c.jsonl 1", "b.jsonl 0"]
    with pytest.raises(ValueError, match="'three' not found"):
        prompts(folder, subset="three")


def test_a_broken_line_in_a_split_is_skipped_and_listed(tmp_path):
    folder = make_folder(tmp_path / "my set [1]", {"train.jsonl": 1, "test.jsonl": 1})
    (tmp_path / "my set [1]" / "train.jsonl").write_text('"a"\n{broken\n"b"\n')
    rejects = Rejects()
    found = read_conversations(DataConfig(path=folder, split="train"), rejects)
    assert [conversation.origin for conversation in found] == ["train.jsonl line 1", "train.jsonl line 3"]
    assert [origin for origin, _ in rejects.rows] == ["train.jsonl line 2"]


@pytest.mark.parametrize("source", ["set", "set/rows.jsonl", "saved"])
def test_a_split_or_subset_that_a_source_lacks_is_refused(tmp_path, source):
    make_folder(tmp_path / "set", {"rows.jsonl": 3})
    datasets.Dataset.from_dict({"prompt": [f"rows.jsonl {n}" for n in range(3)]}).save_to_disk(tmp_path / "saved")
    assert prompts(tmp_path / source, split="train[1:2]") == ["rows.jsonl 1"]
    for settings, message in [
        ({"split": "test"}, r"no split 'test'; set data\.split to one of \['train'\]"),
        ({"split": "train+test[:1]"}, "no split 'test'"),
        ({"split": "train[1]"}, r"data\.split=train\[1\] is not like"),
        ({"subset": "main"}, r"no subsets; leave out data\.subset=main"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_sources(DataConfig(path=str(tmp_path / source), **settings))
