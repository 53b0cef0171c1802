import json
from dataclasses import replace

import pytest
import torch

from eagle import DecodeConfig, Engine, PromptsConfig, evaluate
from eagle.data.store import Store
from eagle.decoding import Generation, Round
from eagle.decoding.sampling import Sampler
from eagle.evaluation.metrics import acceptance_metrics, interval, loops
from tests import tiny


def generation(*accepted, context=10):
    return Generation([1], [2], rounds=[Round(context, 3, count, 0) for count in accepted])


def test_scripted_rounds_give_the_known_acceptance_figures():
    found = acceptance_metrics([generation(3, 0), generation(1, context=300)], depth=3)
    assert found["acceptance_length"] == pytest.approx(7 / 3)
    assert found["acceptance_per_depth"] == pytest.approx([2 / 3, 1 / 3, 1 / 3])
    assert found["conditional_acceptance_per_depth"] == pytest.approx([2 / 3, 1 / 2, 1])
    assert found["by_context_length"] == {
        "0-127": {"rounds": 2, "acceptance_length": 2.5},
        "256-511": {"rounds": 1, "acceptance_length": 2},
    }


def test_the_interval_resamples_answers_not_rounds():
    # 100 answers whose own acceptance lengths are 1 or 3: the mean's standard error is 0.1.
    assert interval([generation(*[n % 2 * 2] * 50) for n in range(100)]) == pytest.approx([1.804, 2.196], abs=0.03)


def test_looping_means_a_long_span_three_times():
    assert loops(list(range(15)) * 3)
    assert not loops(list(range(15)) * 2 + list(range(100, 150)))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_multi_turn_file_gives_a_line_a_turn_in_order(stock, trained, tmp_path, batch_size):
    rows = [
        {"category": "a", "turns": ["one", "two"]},
        {"category": "b", "turns": ["x" * 600]},
        {"category": "b", "turns": ["three", "four"]},
    ]
    (tmp_path / "bench.jsonl").write_text("\n".join([*map(json.dumps, rows), "{broken"]))
    engine = Engine.from_pretrained(
        trained, mode="chain", depth=4, max_new_tokens=12, batch_size=batch_size, lookup=True
    )
    metrics = evaluate(engine, PromptsConfig(str(tmp_path / "bench.jsonl")), tmp_path, transformers=True)

    lines = [json.loads(line) for line in (tmp_path / "generations.jsonl").read_text().splitlines()]
    assert [(line["origin"][-1], line["turn"], line["error"] is None) for line in lines] == [
        ("1", 1, True),
        ("1", 2, True),
        ("2", 1, False),
        ("3", 1, True),
        ("3", 2, True),
    ]
    del lines[2]
    assert [line["token_ids"] for line in lines] == [tiny.greedy(stock, line["prompt_ids"], 12) for line in lines]
    second = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": lines[0]["text"]},
        {"role": "user", "content": "two"},
    ]
    assert (
        lines[1]["prompt_ids"] == tiny.tokenizer().apply_chat_template(second, add_generation_prompt=True)["input_ids"]
    )

    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics
    assert metrics["acceptance_length"] == pytest.approx(
        sum(len(line["token_ids"]) - 1 for line in lines) / sum(line["rounds"] for line in lines)
    )
    assert metrics["acceptance_length"] == pytest.approx(
        1 + metrics["head_tokens_per_round"] + metrics["lookup_tokens_per_round"]
    )
    assert metrics["speedup"] == pytest.approx(metrics["tokens_per_second"] / metrics["plain_tokens_per_second"])
    assert (metrics["matches_plain"], metrics["matches_transformers"], len(metrics["skipped"])) == (True, True, 2)
    assert {name: found["answers"] for name, found in metrics["by_category"].items()} == {"a": 2, "b": 2}
    assert set(metrics["seconds"]) == {"prefill", "draft", "verify", "commit"}


def test_a_divergence_is_reported_with_its_place_and_logit_margin(stock, target, trained_head, monkeypatch):
    choose = Sampler.choose

    def second_best_under_a_draft(self, logits, tree):
        return logits.topk(2).indices[..., 1] if tree.size > 1 else choose(self, logits, tree)

    monkeypatch.setattr(Sampler, "choose", second_best_under_a_draft)
    engine = Engine(target, trained_head, DecodeConfig(mode="chain", max_new_tokens=6))
    metrics = evaluate(engine, PromptsConfig(limit=1))
    plain = engine.generate(
        "Write a short note to a neighbour asking them to water my tomato plants while I am away next week.",
        mode="plain",
    )
    best, second = stock(torch.tensor([plain.prompt_ids + plain.token_ids[:1]])).logits[0, -1].topk(2).values.tolist()
    assert (metrics["matches_plain"], metrics["first_divergence"]["position"]) == (False, 1)
    assert metrics["first_divergence"]["logit_margin"] == pytest.approx(best - second, abs=1e-4)


def test_a_store_gives_its_held_out_prompts(target, trained, tmp_path):
    evaluate(Engine(target, decode=DecodeConfig(max_new_tokens=2)), PromptsConfig(str(trained / "store")), tmp_path)
    found = [json.loads(line)["prompt_ids"] for line in (tmp_path / "generations.jsonl").read_text().splitlines()]
    split = Store(trained / "store").heldout
    samples = [split.read(index, ()) for index in range(len(split))]
    assert found == [sample.tokens[: tiny.answer_start(sample)] for sample in samples]


def test_an_evaluation_outlives_a_cache_that_is_too_small_for_the_cost_model(target, trained_head, tmp_path, caplog):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(json.dumps({"turns": [text]}) for text in ("one", "x" * 300)))
    decode = DecodeConfig(mode="chain", max_new_tokens=6)
    roomy = evaluate(Engine(target, trained_head, decode), PromptsConfig(str(prompts)))
    assert roomy["predicted_speedup"] > 0

    small = evaluate(Engine(target, trained_head, replace(decode, cache_gib=0.0004)), PromptsConfig(str(prompts)))
    assert (small["answers"], small["matches_plain"], small["predicted_speedup"]) == (1, True, None)
    assert ["decode.cache_gib" in reason for reason in small["skipped"]] == [True]
    assert "no predicted speed-up" in caplog.text


def test_the_plain_pass_can_be_skipped(target, trained_head):
    metrics = evaluate(
        Engine(target, trained_head, DecodeConfig(mode="chain", max_new_tokens=4)), PromptsConfig(limit=2), plain=False
    )
    assert (metrics["speedup"], metrics["plain_tokens_per_second"], metrics["matches_plain"], metrics["answers"]) == (
        None,
        None,
        None,
        2,
    )
