"""A head that has the whole vocabulary can keep its drafts to frequent tokens."""

import json

import pytest
import torch

from eagle import DataConfig, DecodeConfig, Engine, HeadConfig, PromptsConfig, TrainConfig, evaluate, train
from eagle.checkpoints import Checkpoint
from eagle.data.store import Store
from eagle.errors import UserError
from tests import tiny

VOCAB, FREQUENT = 6000, 4096
PROMPTS = tiny.prompts(3)


@pytest.fixture(scope="module")
def wide():
    return tiny.model(vocab_size=VOCAB, num_hidden_layers=4)


@pytest.fixture(scope="module")
def run(wide, tmp_path_factory):
    data = DataConfig(limit=8, heldout=2, max_new_tokens=20, max_length=96)
    steps = TrainConfig(max_steps=2, evaluations=1)
    return train(tmp_path_factory.mktemp("run"), tiny.target(wide), HeadConfig("eagle1"), data, steps)


def test_a_trained_head_keeps_the_tokens_of_its_data(run):
    counts = Store(run.head.with_name("store")).train.token_counts(VOCAB)
    seen = set(counts.nonzero()[:, 0].tolist())
    kept = set(Checkpoint(run.head).load(run.target).frequent_tokens.tolist())
    assert max(seen) > FREQUENT
    assert kept == seen | set(sorted(set(range(VOCAB)) - seen)[: FREQUENT - len(seen)])


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("settings", [{"kind": "eagle1"}, {"kind": "eagle3", "draft_vocab_size": VOCAB}], ids=str)
def test_its_logits_are_the_whole_layers_at_those_tokens_and_the_text_stays(wide, pack, settings):
    target = tiny.target(wide, pack=pack)
    head = tiny.head(target, **settings)
    head.frequent_tokens = torch.arange(VOCAB - FREQUENT, VOCAB)
    engine = Engine(target, head, DecodeConfig("chain", frequent_tokens=True, max_new_tokens=12))
    output = torch.randn(1, 3, 64)
    expected = head.logits(output)[..., -FREQUENT:]
    assert (engine.prepared_head.logits(output) - expected).norm() < (0.02 if pack else 1e-6) * expected.norm()

    updates = list(engine.stream(PROMPTS))
    assert min(update.tree.tokens[:, 1:].min() for update in updates if update.tree and update.tree.height) >= 1904
    assert [g.token_ids for g in engine.generate(PROMPTS)] == [tiny.greedy(wide, prompt, 12) for prompt in PROMPTS]


def test_a_head_that_records_none_takes_the_lowest_ids_and_the_end_tokens(wide):
    target = tiny.target(wide)
    target.end_tokens = frozenset([VOCAB - 1])
    vocabulary = Engine(target, tiny.head(target, kind="eagle1")).prepared_head.vocabulary
    assert vocabulary.tolist() == [*range(FREQUENT - 1), VOCAB - 1]


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, FREQUENT),
        ({"frequent_tokens": False}, VOCAB),
        ({"mode": "chain"}, VOCAB),
        ({"mode": "chain", "frequent_tokens": True}, FREQUENT),
    ],
)
def test_only_auto_uses_them_unasked_and_results_say_so(run, settings, size):
    engine = Engine(run.target, Checkpoint(run.head).load(run.target), DecodeConfig(max_new_tokens=4, **settings))
    assert evaluate(engine, PromptsConfig(limit=1), plain=False)["head"]["draft_vocab_size"] == size


@pytest.mark.parametrize("value", ["not base 64", "AAAA", [1, 2]])
def test_a_damaged_record_is_named(run, tmp_path, value):
    config = json.loads((run.head / "config.json").read_text())
    config["drafthead"]["frequent_tokens"] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(run.head / "model.safetensors")
    with pytest.raises(UserError, match="does not load: its frequent_tokens are not"):
        Checkpoint(tmp_path).load(run.target)
