import random

import pytest

from eagle import DecodeConfig, Engine
from eagle.decoding.sequence import Sequence
from eagle.decoding.tree import HEAD
from tests import tiny


def streamed(target, text, block, **settings):
    """Feed a sequence the text's bytes in blocks, as accepted drafts would. Returns the pieces and the generation."""
    tokens, sequence = [*target.chat.encode(text), tiny.END], Sequence(0, [5], DecodeConfig(**settings), 0, target)
    pieces = []
    while not sequence.generation.finish_reason:
        at = len(sequence.generation.token_ids)
        pieces.append(sequence.emit(tokens[at : at + block], [HEAD] * block, block).text)
    return pieces, sequence.generation


@pytest.mark.parametrize("block", [1, 2, 5])
def test_characters_split_across_tokens_are_streamed_whole(target, block):
    pieces, generation = streamed(target, "é 日本語 🦅!", block)
    assert "".join(pieces) == generation.text == "é 日本語 🦅!"
    assert (generation.token_ids[-1], generation.finish_reason) == (tiny.END, "end")


@pytest.mark.parametrize("seed", range(60))
def test_text_ends_before_the_first_stop_string_to_be_completed(target, seed):
    rng = random.Random(seed)
    text, *stops = ("".join(rng.choices("abé", k=size)) for size in (20, rng.randint(1, 4), rng.randint(2, 5)))
    end = next((n for n in range(len(text) + 1) if any(text[:n].endswith(stop) for stop in stops)), None)
    pieces, generation = streamed(target, text, rng.randint(1, 6), stop=stops)
    if end is None:
        assert ("".join(pieces), generation.finish_reason) == (text, "end")
    else:
        assert "".join(pieces) == text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
        assert (len(generation.token_ids), generation.finish_reason) == (len(text[:end].encode()), "stop")


def test_the_stream_adds_up_to_the_generation(target, trained_head):
    engine = Engine(target, trained_head, DecodeConfig(mode="chain", max_new_tokens=40, batch_size=2))
    prompts = ["one", [{"role": "user", "content": "two"}], [1, 2, 3]]
    updates = list(engine.stream(prompts))
    for index, generation in enumerate(engine.generate(prompts)):
        own = [update for update in updates if update.index == index]
        assert [token for update in own for token in update.token_ids] == generation.token_ids
        assert "".join(update.text for update in own) == generation.text == target.chat.decode(generation.token_ids)
        assert sum(update.sources.count("head") for update in own) == sum(r.head for r in generation.rounds)
        assert len(own) == len(generation.rounds) + 1
