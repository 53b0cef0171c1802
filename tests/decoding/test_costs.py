"""`auto` remembers what rounds cost, and corrects that as they run."""

import gc
import json
import random

import numpy as np
import pytest

from eagle import Engine
from eagle.decoding import planner
from eagle.decoding.costs import RoundCosts
from tests import tiny

SIZES = [1, 2, 3, 4, 6, 8]


@pytest.fixture
def timings(tmp_path, monkeypatch):
    """A list that gets an entry whenever the machine is timed. Its files go to `tmp_path`."""
    monkeypatch.setenv("DRAFTHEAD_CACHE", str(tmp_path))
    measure, calls = planner.measure_costs, []
    monkeypatch.setattr(planner, "measure_costs", lambda *arguments: calls.append(1) or measure(*arguments))
    return calls


def use_once(target, head, **settings):
    text = Engine(target, head).generate([1, 2, 3], max_new_tokens=30, **settings).token_ids
    gc.collect()
    return text


def test_a_machine_is_timed_once_for_each_model_head_shape_and_batch_size(target, timings, tmp_path):
    use_once(target, tiny.head(target))
    (path,) = tmp_path.rglob("*.json")
    first = path.read_text()
    use_once(target, tiny.head(target, seed=1))
    assert len(timings) == 1
    assert path.read_text() != first  # the rounds have corrected it

    use_once(target, tiny.head(target, hidden_size=32))
    use_once(target, tiny.head(target), batch_size=2)
    other = tiny.target(tiny.model(num_hidden_layers=7))
    use_once(other, tiny.head(other))
    assert len(timings) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace("drift", "shift"),
        lambda text: json.dumps(json.loads(text) | {"pass_seconds": [1.0]}),
        lambda text: json.dumps(json.loads(text) | {"drift": 0}),
        lambda text: json.dumps(json.loads(text) | {"wide_level": float("nan")}),
        lambda text: json.dumps(json.loads(text) | {"pass_tokens": None}),
    ],
)
def test_a_damaged_file_is_replaced(target, timings, tmp_path, damage):
    head = tiny.head(target)
    expected = use_once(target, head)
    (path,) = tmp_path.rglob("*.json")
    path.write_text(damage(path.read_text()))
    assert use_once(target, head) == use_once(target, head) == expected
    assert len(timings) == 2


def test_without_a_writable_folder_it_decodes_and_says_so(stock, target, timings, tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "timings").touch()
    assert use_once(target, tiny.head(target)) == tiny.greedy(stock, [1, 2, 3], 30)
    assert "set DRAFTHEAD_CACHE to a writable folder" in caplog.text


def test_wrong_timings_converge_on_the_true_ones_through_noise_stalls_and_drift():
    rng = random.Random(0)
    true = dict(zip(SIZES, [8, 8.1, 8.5, 9, 11.5, 15], strict=True))
    costs = RoundCosts(SIZES, [8, 11, 9, 14, 14, 14])
    for round_ in range(1500):
        nodes = rng.choice(SIZES)
        load = 3 if round_ % 500 < 250 else 1
        stall = 20 if rng.random() < 0.03 else 1
        costs.correct_verify(true[nodes] * load * stall * rng.uniform(0.97, 1.03), 1, nodes, context=0)
    assert costs.verify(1, np.array(SIZES), context=0) == pytest.approx(list(true.values()), rel=0.05)


def test_a_size_that_was_timed_too_dear_costs_no_more_than_a_larger_one():
    costs = RoundCosts(SIZES, [8, 30, 9, 9.5, 11, 15])
    assert costs.verify(1, np.array([1, 2, 3, 5, 12]), context=0) == pytest.approx([8, 9, 9, 10.25, 20.5])
