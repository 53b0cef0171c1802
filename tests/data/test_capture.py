import json
from dataclasses import replace

import pytest
import torch

from eagle import DataConfig, Engine
from eagle.data import capture as capture_module
from eagle.data.capture import capture
from eagle.data.samples import coloured
from eagle.data.store import Store
from eagle.training.batches import Loader
from tests import tiny

TAPS = [2, 4, 5, 8]
SMALL = DataConfig(limit=12, heldout=2, shard_rows=5, max_new_tokens=10, max_length=128, dtype="float32")


def rows(path, count, **changes):
    lines = [
        {"messages": [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"a{n}"}]}
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return replace(SMALL, **{"path": str(path), "limit": None} | changes)


def everything(split, taps=()):
    return [split.read(index, taps) for index in range(len(split))]


@torch.no_grad()
def hidden(stock, tokens):
    states = stock(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([states[tap][0] for tap in TAPS], -1)


def test_the_target_writes_prompts_and_greedy_answers_with_their_features_in_one_pass(
    stock, target, tmp_path, monkeypatch
):
    monkeypatch.setattr("eagle.data.writer.compute_features", lambda *_: pytest.fail("the target ran a second time"))
    store = capture(target, SMALL, TAPS, tmp_path)
    samples = everything(store.train, TAPS) + everything(store.heldout, TAPS)
    assert (len(store.train), len(store.heldout), len({tuple(sample.tokens) for sample in samples})) == (12, 2, 14)
    for sample in samples:
        start, shown = tiny.answer_start(sample), coloured(sample, target.chat).plain
        assert target.chat.tokenizer.decode(sample.tokens[:start]).endswith("</s>\n<s>assistant\n")
        # A training prompt is the target's writing too, after its first token; the template never is.
        assert ("⟧</s>\n<s>assistant\n⟦" in shown) == sample.origin.startswith("shard")
        assert not any(sample.mask[: len("<user\n") + 1])
        assert sample.tokens[start:] == tiny.greedy(stock, sample.tokens[:start], 10)
        torch.testing.assert_close(sample.features, hidden(stock, sample.tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_features_do_not_depend_on_the_batch(stock, target, batch_size):
    prompts = [list(range(length)) for length in (3, 17, 40)] * 2
    for generation in Engine(target).generate(
        prompts, capture=TAPS, batch_size=batch_size, prefill_chunk=16, max_new_tokens=4
    ):
        expected = hidden(stock, generation.prompt_ids + generation.token_ids)
        torch.testing.assert_close(generation.features, expected, atol=1e-4, rtol=1e-4)


def test_answers_are_rewritten_turn_by_turn_unless_kept(stock, target, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"turns": ["a", "b"]}))
    store = capture(target, replace(SMALL, path=str(tmp_path / "chat.jsonl")), TAPS, tmp_path / "two")
    history, expected = [], []
    for text in "ab":
        history.append({"role": "user", "content": text})
        expected += (answer := tiny.greedy(stock, target.chat.prompt_ids(history), 10))
        history.append({"role": "assistant", "content": target.chat.decode(answer)})
    samples = everything(store.train, TAPS)
    assert [token for s in samples for token, flag in zip(s.tokens, s.mask, strict=True) if flag] == expected
    torch.testing.assert_close(samples[-1].features, hidden(stock, samples[-1].tokens), atol=1e-4, rtol=1e-4)

    kept = capture(target, rows(tmp_path / "rows.jsonl", 11, answers="keep"), TAPS, tmp_path / "kept")
    assert [target.chat.decode(s.tokens[s.mask.index(True) :]) for s in everything(kept.train)] == [
        f"a{n}" for n in range(11) if n != 9
    ]
    (heldout,) = everything(kept.heldout)  # measured on the target's own answer all the same
    assert heldout.tokens[heldout.mask.index(True) :] == tiny.greedy(
        stock, target.chat.prompt_ids([{"role": "user", "content": "q9"}]), 10
    )


def test_no_held_out_prompt_is_trained_on_and_repeated_rows_are_not_lost(target, tmp_path):
    texts = [f"q{n}" for n in range(20)] + ["q9", "q19", "q0"]
    texts[3] = "q19"
    (tmp_path / "rows.txt").write_text("\n".join(texts))
    store = capture(
        target, replace(SMALL, path=str(tmp_path / "rows.txt"), limit=None, max_new_tokens=1), [], tmp_path / "store"
    )
    assert [sample.origin for sample in everything(store.heldout)] == ["rows.txt line 10"]
    assert [int(sample.origin.split()[-1]) for sample in everything(store.train)] == [
        n for n in range(1, 24) if n not in (10, 21)
    ]
    assert json.loads((tmp_path / "store" / "heldout.jsonl").read_text())["messages"][0]["content"] == "q9"


def test_a_finished_store_is_reused_and_one_for_something_else_refused(target, tmp_path):
    data, folder = rows(tmp_path / "rows.jsonl", 6), tmp_path / "store"
    capture(target, data, TAPS, folder)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    store = capture(target, data, TAPS, folder)
    with pytest.raises(ValueError, match="has other weights"):
        capture(tiny.target(tiny.model(seed=1)), data, TAPS, folder)
    with pytest.raises(ValueError, match=r"taps was \[2, 4, 5, 8\] and is now \[1, 8\]"):
        capture(target, data, [1, 8], folder)
    with pytest.raises(ValueError, match=r"data\.max_new_tokens was 10 and is now 11"):
        capture(target, replace(data, max_new_tokens=11), TAPS, folder)
    with pytest.raises(ValueError, match=r"data\.contents was"):
        capture(target, rows(tmp_path / "rows.jsonl", 7), TAPS, folder)
    with pytest.raises(ValueError, match=r"holds taps \[2, 4, 5, 8\], but this head reads \[1, 8\]"):
        Loader(store, target, [1], 0.2)
    assert before == {path: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_a_store_that_would_not_fit_is_refused_before_the_target_writes(target, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "stream", lambda *_, **__: pytest.fail("the target has started"))
    with pytest.raises(ValueError, match=r"needs up to .* GiB, but data\.max_gib=0\.0001"):
        capture(target, replace(SMALL, max_gib=1e-4), TAPS, tmp_path / "store")
    monkeypatch.setattr(capture_module, "free_bytes", lambda _: 1000)
    with pytest.raises(ValueError, match="of disk are free"):
        capture(target, rows(tmp_path / "rows.jsonl", 6), TAPS, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_the_size_estimate_for_given_answers_is_the_stores_size(target, tmp_path):
    data = rows(tmp_path / "rows.jsonl", 40, answers="keep", heldout=0, shard_rows=40)
    size = sum(path.stat().st_size for path in capture(target, data, TAPS, tmp_path / "a").train.paths) / 2**30
    capture(target, replace(data, max_gib=size * 1.06), TAPS, tmp_path / "b")
    with pytest.raises(ValueError, match="needs up to"):
        capture(target, replace(data, max_gib=size), TAPS, tmp_path / "c")


def test_a_few_rejects_are_listed_and_many_stop_the_job(target, tmp_path):
    data = rows(tmp_path / "rows.jsonl", 12)
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write("{broken\n" + json.dumps({"prompt": "x" * 200}) + "\n")
    with pytest.raises(
        ValueError, match=r"2 of 14 rows were rejected, and data\.max_rejects is 0\.1\. rows\.jsonl line 13"
    ):
        capture(target, replace(data, max_rejects=0.1), [], tmp_path / "strict")
    capture(target, data, [], tmp_path / "store")
    first, second = (tmp_path / "store" / "rejects.txt").read_text().splitlines()
    assert first.startswith("rows.jsonl line 13: not valid JSON")
    assert second.startswith("rows.jsonl line 14: its prompt has 219 tokens")
    (tmp_path / "empty.jsonl").write_text("\n")
    with pytest.raises(ValueError, match="no usable rows"):
        capture(target, replace(data, path=str(tmp_path / "empty.jsonl")), [], tmp_path / "empty")


@pytest.mark.parametrize("taps", [TAPS, []], ids=["offline", "online"])
def test_one_sample_with_non_finite_features_is_skipped_and_many_stop_the_job(taps, tmp_path):
    def usable(character, folder):
        stock = tiny.model()
        stock.model.embed_tokens.weight.data[tiny.tokenizer().encode(character)] = torch.nan
        target = tiny.target(stock)
        store = capture(target, rows(tmp_path / "rows.jsonl", 10, answers="keep", heldout=0), taps, tmp_path / folder)
        loader = Loader(store, target, TAPS[:-1], 0.2)
        batches = [loader.load(store.train, [index]) for index in range(len(store.train))]
        assert all(batch.features.isfinite().all() for batch in batches)
        return sum(len(batch.labelled) > 0 for batch in batches)

    assert usable("7", "one") == 9
    with pytest.raises(ValueError, match="not finite"):
        usable("a", "all")


def test_an_unfinished_damaged_or_newer_store_is_not_opened(target, tmp_path):
    capture(target, SMALL, TAPS, tmp_path)
    manifest = json.loads((tmp_path / "store.json").read_text())
    for change, message in (({"shards": None}, "unfinished"), ({"format_version": 2}, "format version 2")):
        (tmp_path / "store.json").write_text(json.dumps(manifest | change))
        with pytest.raises(ValueError, match=message):
            Store(tmp_path)
    (tmp_path / "store.json").write_text(json.dumps(manifest))
    (tmp_path / "shard-000001.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"shard-000001\.safetensors is damaged"):
        Store(tmp_path)
