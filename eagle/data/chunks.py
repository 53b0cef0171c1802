"""Which conversations go into which shard. No held-out prompt is among the training ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count, islice

from eagle.config import DataConfig
from eagle.data.conversations import Conversation, Rejects
from eagle.data.mixing import read_mix
from eagle.data.store import HELDOUT
from eagle.data.writer import Writer

Chunk = tuple[str, Callable[[], list[Conversation]]]  # a shard's name, and how to get its conversations


def given_chunks(data: DataConfig, rejects: Rejects) -> Iterator[Chunk]:
    """Every tenth of the first rows is held out, so a small file keeps most of its own."""
    stream = read_mix(data, rejects)
    first = list(islice(stream, 10 * data.heldout))
    counts = Counter(map(_question, first))
    heldout = [conversation for conversation in first[9::10] if counts[_question(conversation)] == 1]
    yield HELDOUT, heldout.copy
    rest, names = _unseen(chain(first, stream), heldout), _names()
    while chunk := list(islice(rest, data.shard_rows)):
        yield next(names), chunk.copy


def written_chunks(writer: Writer, total: int, seed: int) -> Iterator[Chunk]:
    """The target writes a shard's prompts only if that shard is still to be made."""
    rows = writer.data.shard_rows
    heldout = writer.prompts(HELDOUT, min(writer.data.heldout, total), seed)

    def write(name: str, number: int) -> list[Conversation]:
        return list(_unseen(iter(writer.prompts(name, number, seed)), heldout))

    yield HELDOUT, heldout.copy
    for start, name in zip(range(0, total, rows), _names(), strict=False):
        yield name, partial(write, name, min(rows, total - start))


def _names() -> Iterator[str]:
    return (f"shard-{number:06}" for number in count())


def _question(conversation: Conversation) -> tuple[str, ...]:
    return tuple(message["content"] for message in conversation.messages if message["role"] != "assistant")


def _unseen(conversations: Iterator[Conversation], heldout: list[Conversation]) -> Iterator[Conversation]:
    asked = set(map(_question, heldout))
    return (conversation for conversation in conversations if _question(conversation) not in asked)
