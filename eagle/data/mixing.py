"""This module reads several sources of conversations as one, in set proportions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import islice
from os import PathLike
from typing import Any

from eagle.config import DataConfig, SourceConfig
from eagle.data.columns import Ambiguous
from eagle.data.conversations import Conversation, Rejects, check_source, describe_columns, read_conversations
from eagle.data.store import is_store
from eagle.errors import UserError

# Hydra checks the types of other settings, but not those inside an entry of `data.mix`.
MIX_TYPES: dict[str, tuple[Any, str]] = {
    "path": (str | PathLike, "text"),
    "subset": (str | None, "text"),
    "split": (str | None, "text"),
    "streaming": (bool, "true or false"),
    "columns": (Mapping, "a mapping"),
    "limit": (int | None, "a whole number"),
    "turns": (int | None, "a whole number"),
}


def sources(data: DataConfig) -> list[tuple[SourceConfig, float]]:
    """Return each source of the training data with its weight. There is none where the target writes its own data."""
    if data.mix:
        return [_parse_mix_entry(data, entry) for entry in data.mix]
    if data.path:
        return [(data, 1.0)]
    return []


def _parse_mix_entry(data: DataConfig, entry: dict[str, Any]) -> tuple[SourceConfig, float]:
    """Return the source and weight of one entry of `data.mix`. It inherits the settings of `data`, but for `limit`."""
    overrides = dict(entry)
    weight = overrides.pop("weight", 1)
    known = [field.name for field in fields(SourceConfig)]
    unknown = overrides.keys() - known
    valid_weight = isinstance(weight, int | float) and 0 < weight < math.inf
    if "path" not in overrides or unknown or not valid_weight:
        raise UserError(f"data.mix: {overrides} needs a path and a weight above 0; its other keys can be {known[1:]}")
    for key, value in overrides.items():
        allowed, description = MIX_TYPES[key]
        if not isinstance(value, allowed):
            raise UserError(f"data.mix: {key}={value!r} must be {description}")
    inherited = replace(data, mix=[], limit=None)
    return replace(inherited, **overrides), weight


def check_sources(data: DataConfig) -> None:
    """Fail now if a source is missing, ambiguous, damaged at its start or without a usable row. Nothing is logged."""
    for source, _ in sources(data):
        try:
            check_source(source)
        except Ambiguous as error:
            if data.mix:
                raise Ambiguous(f"{error} (in data.mix, give that source its own columns)") from None
            raise


def describe_sources(data: DataConfig) -> list[str]:
    """Return a line for each source that says what its columns are read as. A store has no columns, so gets none."""
    with_columns = [source for source, _ in sources(data) if not is_store(source.path)]
    return [f"Reading {source.path}: {describe_columns(source)}" for source in with_columns]


def read_mix(data: DataConfig, rejects: Rejects) -> Iterator[Conversation]:
    """Return up to `data.limit` conversations, drawn from the sources in proportion to their weights.

    A source that runs out starts again, until all have been read to their end.
    """
    weighted = sources(data)
    # The sources are opened outside the generator, so that a missing one fails at once.
    streams = [read_conversations(source, rejects) for source, _ in weighted]

    def interleave() -> Iterator[Conversation]:
        weights = [weight for _, weight in weighted]
        taken = [0] * len(streams)
        unfinished = set(range(len(streams)))
        upcoming = [next(stream, None) for stream in streams]
        while unfinished:
            # A source's conversations are due at even intervals of 1 / weight. The one due soonest goes next.
            due = [(count + 0.5) / weight for count, weight in zip(taken, weights, strict=True)]
            index = due.index(min(due))
            source, _ = weighted[index]
            conversation = upcoming[index]
            if conversation is None:
                rejects.check(data.max_rejects)
                raise UserError(f"{source.path} has no usable rows")
            yield conversation

            taken[index] += 1
            upcoming[index] = next(streams[index], None)
            if upcoming[index] is None:
                unfinished.discard(index)
                if unfinished:
                    # The source's rejected rows were counted on its first reading.
                    streams[index] = read_conversations(source, Rejects(quiet=True))
                    upcoming[index] = next(streams[index])

    return islice(interleave(), data.limit)
