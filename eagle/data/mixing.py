"""Several sources as one, in set proportions."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import islice

from eagle.config import DataConfig, SourceConfig
from eagle.data.columns import Ambiguous
from eagle.data.conversations import Conversation, Rejects, check_source, describe_columns, read_conversations
from eagle.data.store import is_store


def sources(data: DataConfig) -> list[tuple[SourceConfig, float]]:
    """Each source of the training data with its weight; none where the target writes its own."""
    if not data.mix:
        return [(data, 1.0)] if data.path else []
    known, parts = [field.name for field in fields(SourceConfig)], list[tuple[SourceConfig, float]]()
    for entry in map(dict, data.mix):
        weight = entry.pop("weight", 1)
        if (
            "path" not in entry
            or entry.keys() - known
            or not isinstance(weight, int | float)
            or not 0 < weight < math.inf
        ):
            raise ValueError(f"data.mix: {entry} needs a path and a weight above 0; its other keys can be {known[1:]}")
        parts.append((replace(replace(data, mix=[], limit=None), **entry), weight))
    return parts


def check_sources(data: DataConfig) -> None:
    """Fail now if a source is missing, ambiguous, damaged at its start or without a usable row. Logs nothing."""
    for source, _ in sources(data):
        try:
            check_source(source)
        except Ambiguous as error:
            if data.mix:
                raise Ambiguous(f"{error} (in data.mix, give that source its own columns)") from None
            raise


def describe_sources(data: DataConfig) -> list[str]:
    """A line for each source, which says what its columns are read as. A store has no columns."""
    given = [source for source, _ in sources(data) if not is_store(source.path)]
    return [f"Reading {source.path}: {describe_columns(source)}" for source in given]


def read_mix(data: DataConfig, rejects: Rejects) -> Iterator[Conversation]:
    """Rows come in proportion to the weights. A source that runs out starts again, until all have been read."""
    parts = sources(data)
    streams = [read_conversations(source, rejects) for source, _ in parts]

    def mixed() -> Iterator[Conversation]:
        taken, unread = [0] * len(parts), set(range(len(parts)))
        upcoming = [next(stream, None) for stream in streams]
        while unread:
            index = min(range(len(parts)), key=lambda i: (taken[i] + 0.5) / parts[i][1])
            if (conversation := upcoming[index]) is None:
                rejects.check(data.max_rejects)
                raise ValueError(f"{parts[index][0].path} has no usable rows")
            yield conversation
            taken[index] += 1
            upcoming[index] = next(streams[index], None)
            if upcoming[index] is None:
                unread.discard(index)
                if unread:
                    streams[index] = read_conversations(parts[index][0], Rejects(quiet=True))
                    upcoming[index] = next(streams[index])

    return islice(mixed(), data.limit)
