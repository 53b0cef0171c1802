"""Which conversations go into which shard. No held-out conversation's first prompt occurs in a training one."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count, islice

from eagle.config import DataConfig
from eagle.data.conversations import Conversation, Rejects
from eagle.data.mixing import read_mix
from eagle.data.store import HELDOUT
from eagle.data.writer import Writer

log = logging.getLogger(__name__)

Chunk = tuple[str, Callable[[], list[Conversation]]]  # a shard's name, and how to get its conversations


def given_chunks(data: DataConfig, rejects: Rejects) -> Iterator[Chunk]:
    """Every tenth of the first rows is held out, so a small file keeps most of its own."""
    stream = read_mix(data, rejects)
    first = list(islice(stream, 10 * data.heldout))
    heldout, training = _hold_out(first)
    yield HELDOUT, heldout.copy

    overlap = _Overlap(heldout)
    rest = overlap.leave_out(chain(training, stream))
    names = _names()
    try:
        while chunk := list(islice(rest, data.shard_rows)):
            yield next(names), chunk.copy
    finally:  # a time limit ends the reading early
        overlap.report()


def written_chunks(writer: Writer, total: int, seed: int) -> Iterator[Chunk]:
    """The target writes a shard's prompts only if that shard is still to be made."""
    rows = writer.data.shard_rows
    heldout = writer.prompts(HELDOUT, min(writer.data.heldout, total), seed)
    overlap = _Overlap(heldout)

    def write(name: str, number: int) -> list[Conversation]:
        return list(overlap.leave_out(writer.prompts(name, number, seed)))

    yield HELDOUT, heldout.copy
    try:
        for start, name in zip(range(0, total, rows), _names(), strict=False):
            yield name, partial(write, name, min(rows, total - start))
    finally:
        overlap.report()


class _Overlap:
    """Keeps the held-out conversations' first prompts out of training, and counts what that costs."""

    def __init__(self, heldout: list[Conversation]) -> None:
        self._heldout_prompts = {_first_prompt(conversation) for conversation in heldout}
        self._left_out = 0

    def leave_out(self, conversations: Iterable[Conversation]) -> Iterator[Conversation]:
        for conversation in conversations:
            if self._heldout_prompts.isdisjoint(_prompts(conversation)):
                yield conversation
            else:
                self._left_out += 1

    def report(self) -> None:
        if self._left_out:
            log.info("Conversations left out of training because they repeat a held-out prompt: %d", self._left_out)


def _hold_out(conversations: list[Conversation]) -> tuple[list[Conversation], list[Conversation]]:
    """The held-out ones and the rest. A prompt that recurs stays in training, or all its rows would be lost."""
    occurrences = Counter(chain.from_iterable(map(_prompts, conversations)))
    heldout, training = [], []
    for number, conversation in enumerate(conversations, 1):
        if number % 10 == 0 and occurrences[_first_prompt(conversation)] == 1:
            heldout.append(conversation)
        else:
            training.append(conversation)
    if len(conversations) >= 10 and not heldout:
        log.warning("Nothing is held out, because the first prompt of every tenth conversation occurs in another")
    return heldout, training


def _names() -> Iterator[str]:
    return (f"shard-{number:06}" for number in count())


def _first_prompt(conversation: Conversation) -> str:
    """The first user turn. Under another system prompt it is still the same question."""
    first = next(message for message in conversation.messages if message["role"] == "user")
    return first["content"].strip()


def _prompts(conversation: Conversation) -> set[str]:
    """Every text that the target is given. They are stripped, as many chat templates strip them."""
    return {message["content"].strip() for message in conversation.messages if message["role"] != "assistant"}
