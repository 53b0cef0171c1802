"""Who runs when: places in the batch, the cache's budget, shares of prefill, and kept prefixes."""

import gc
import random
from dataclasses import replace

import pytest

from eagle import DecodeConfig, Engine
from eagle.attention import KVCache
from eagle.decoding import Sequence
from eagle.decoding.prefixes import PrefixCache
from tests import tiny

NEW = 16
TOKEN_GIB = 8 * 2 * 2 * 16 * 4 / 2**30  # the tiny target's keys and values: layers, 2, kv_heads, head_dim, bytes


@pytest.fixture(scope="module")
def engine(target, trained_head):
    return Engine(target, trained_head, DecodeConfig(max_new_tokens=NEW))


def start(engine, prompts, new_tokens=None, **settings):
    """A scheduler that has been given these prompts, and their sequences."""
    decode = replace(engine.settings, **settings)
    scheduler = engine.planner.scheduler(decode)
    sequences = []
    for index, prompt in enumerate(prompts):
        own = replace(decode, max_new_tokens=new_tokens[index]) if new_tokens else decode
        sequences.append(Sequence(index, prompt, own, 0, engine.target))
        scheduler.add(sequences[-1])
    return scheduler, sequences


def finish(scheduler):
    """For each step, the indices of the sequences that got tokens."""
    steps = []
    while scheduler.busy:
        steps.append({update.index for update in scheduler.step()})
    return steps


def first_step(steps, index):
    return min(number for number, step in enumerate(steps) if index in step)


def test_finished_sequences_are_replaced_and_a_long_prefill_stalls_nobody(engine):
    prompts = [[7] * 4, [7] * 4, [7] * 64]
    scheduler, _ = start(engine, prompts, [30, 2, 2], mode="plain", batch_size=2, prefill_chunk=8)
    steps = finish(scheduler)
    assert all(0 in step for step in steps)
    second_ends = max(number for number, step in enumerate(steps) if 1 in step)
    assert first_step(steps, 2) - second_ends == 64 // 8
    assert first_step(steps, 2) < len(steps) - 1


@pytest.mark.parametrize("length", [1, 10, 32])
@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_prompt_behind_long_ones_waits_at_most_two_chunks(engine, target, length, long_prompts):
    scheduler, _ = start(engine, [[7] * 480] * long_prompts, mode="chain", batch_size=16, prefill_chunk=32)
    scheduler.step()
    short = Sequence(99, [8] * length, scheduler.settings, 0, target)
    scheduler.add(short)
    with tiny.passes_of(target) as passes:
        while short.in_prefill:
            scheduler.step()
    assert sum(map(sum, passes)) <= 2 * 32


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(engine, target):
    scheduler, (long,) = start(engine, [[7] * 160], mode="plain", batch_size=16, prefill_chunk=32, max_new_tokens=1)
    for index in range(160 // 8):
        scheduler.add(Sequence(1 + index, [8] * 32, scheduler.settings, 0, target))
        scheduler.step()
    assert long.generation.finish_reason


def test_several_short_prompts_go_in_one_pass(stock, engine, target):
    prompts = tiny.prompts(8, longest=12)
    with tiny.passes_of(target) as passes:
        found = engine.generate(prompts, mode="chain", batch_size=8)
    assert sorted(passes[0]) == sorted(map(len, prompts))
    assert [generation.token_ids for generation in found] == [tiny.greedy(stock, p, NEW) for p in prompts]


@pytest.mark.parametrize("chunk", [8, 40])
def test_the_head_reads_a_prompt_in_chunks_of_prefill_chunk(engine, monkeypatch, chunk):
    sizes = []
    head = engine.prepared_head
    run = head.run

    def noting(name, *inputs, **cache):
        sizes.append(inputs[0].shape[1])
        return run(name, *inputs, **cache)

    monkeypatch.setattr(head, "run", noting)
    prefixes = PrefixCache(1000)  # the second time, the whole prompt reaches the head at once
    for _ in range(2):
        engine.generate([7] * 200, mode="chain", prefill_chunk=chunk, prefixes=prefixes)
    assert max(sizes) == chunk


@pytest.mark.parametrize("seed", range(6))
def test_under_any_budget_sequences_wait_their_turn_and_get_the_text_that_they_get_alone(stock, engine, seed):
    rng = random.Random(seed)
    prompts = tiny.prompts(10, seed, longest=150)
    new_tokens = [rng.randint(1, NEW) for _ in prompts]
    cache_gib = rng.randint(380, 600) * TOKEN_GIB
    settings = {"mode": rng.choice(["plain", "chain", "static_tree"]), "prefill_chunk": rng.randint(16, 100)}
    scheduler, sequences = start(engine, prompts, new_tokens, batch_size=10, cache_gib=cache_gib, **settings)
    pool = scheduler.runner.pool
    assert sum(layer.nbytes for layer in pool.target_cache.layers + pool.head_cache.layers) <= cache_gib * 2**30

    scheduler.step()
    assert scheduler.waiting
    admitted = []
    while scheduler.busy:
        admitted += [sequence.index for sequence in scheduler.running if sequence.index not in admitted]
        scheduler.step()
    assert admitted == sorted(admitted)
    for sequence, prompt, count in zip(sequences, prompts, new_tokens, strict=True):
        assert sequence.generation.token_ids == tiny.greedy(stock, prompt, count)


def test_a_prompt_that_can_never_fit_is_refused_alone(stock, engine):
    prompts = [[1, 2, 3], [7] * 300, [4, 5]]
    settings = {"mode": "chain", "batch_size": 3, "cache_gib": 200 * TOKEN_GIB}
    first, refused, last = engine.generate(prompts, **settings)
    assert [first.token_ids, last.token_ids] == [tiny.greedy(stock, prompts[index], NEW) for index in (0, 2)]
    assert refused.finish_reason == "error"
    assert "can reach 316 tokens" in refused.error
    with pytest.raises(ValueError, match=r"raise decode\.cache_gib"):
        engine.generate(prompts[1], **settings)


@pytest.mark.parametrize("mode", ["plain", "dynamic_tree", "auto"])
def test_an_engines_caches_stay_within_the_budget_without_the_garbage_collector(target, trained_head, mode):
    def cache_bytes():
        return sum(layer.nbytes for each in gc.get_objects() if type(each) is KVCache for layer in each.layers)

    cache_gib = 800 * TOKEN_GIB
    gc.collect()
    gc.disable()
    try:
        before = cache_bytes()
        engine = Engine(target, trained_head, DecodeConfig(lookup=True, max_new_tokens=8, cache_gib=cache_gib))
        for length, own_mode in ((3, mode), (400, "plain"), (300, mode), (5, "plain")):
            abandoned = engine.stream([1] * length, mode=own_mode)
            next(abandoned)
            assert 0 < cache_bytes() - before <= cache_gib * 2**30
            del abandoned
        del engine
        assert cache_bytes() == before
    finally:
        gc.enable()


def test_an_idle_engine_has_given_its_caches_memory_back(engine, monkeypatch):
    """A page that was given back reads as zeros."""
    monkeypatch.setattr("eagle.decoding.pool.WARM_BYTES", 64 * int(TOKEN_GIB * 2**30))
    scheduler, _ = start(engine, [[7] * 400], mode="plain")
    scheduler.step()
    keys = scheduler.runner.pool.target_cache.layers[0][0, 0]
    assert keys[:400].any(-1).all()
    del scheduler
    assert keys[:64].any(-1).all()
    assert not keys[128:384].any()


def test_cancelling_a_sequence_leaves_the_others_alone(stock, engine):
    prompts = tiny.prompts(8, longest=60)
    scheduler, sequences = start(engine, prompts, mode="chain", batch_size=4, prefill_chunk=16)
    for gone in (0, 2, 7, 3):
        scheduler.step()
        scheduler.cancel(sequences[gone])
    finish(scheduler)
    for index in (1, 4, 5, 6):
        assert sequences[index].generation.token_ids == tiny.greedy(stock, prompts[index], NEW)
    assert not scheduler.runner.pool.allocator.extents


@pytest.mark.parametrize("mode", ["plain", "chain"])
def test_kept_prefixes_skip_prefill_and_change_nothing(stock, engine, target, mode):
    prefixes = PrefixCache(1000)
    first = target.chat.prompt_ids([{"role": "user", "content": "ab" * 10}])
    computed = []
    for prompt in (first, [*first, 1, 2, 3], first[:9]):
        with tiny.passes_of(target) as passes:
            found = engine.generate(prompt, mode=mode, prefixes=prefixes)
        computed += passes[0]
        assert found.token_ids == tiny.greedy(stock, prompt, NEW)
        assert found.rounds == engine.generate(prompt, mode=mode).rounds
    assert computed == [len(first), 3, 1]
