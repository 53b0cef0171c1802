"""Raw rows -> records, each of which holds one conversation's values under our names for its columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from eagle.data.columns import MAIN, MESSAGE_FIELDS, Ambiguous, Layout, Layouts, cells_of
from eagle.data.formats import RawRow
from eagle.data.sources import Part

SAMPLE_ROWS = 1000  # of each file, from which its layout is settled


@dataclass
class Record:
    """The values that are not empty, or the reason why there are none."""

    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    reading: str = ""  # which columns were read as what
    error: str | None = None


def read_records(part: Part, named: Mapping[str, str], section: str) -> Iterator[Record]:
    """`named` are the columns that the user has named, in the config's `section`."""
    try:
        yield from _join_messages(_row_records(part.rows, named, section))
    except Ambiguous as error:
        raise Ambiguous(f"{part.name} {error}") from None


def _row_records(raw_rows: Iterator[RawRow], named: Mapping[str, str], section: str) -> Iterator[Record]:
    rows = ((origin, _with_cells(row)) for origin, row in raw_rows)
    sample = list(islice(rows, SAMPLE_ROWS))
    layouts = Layouts([row for _, row in sample if isinstance(row, dict)], named, section)
    for origin, row in chain(sample, rows):
        if isinstance(row, dict):
            yield _record(origin, row, layouts.of(row))
        elif isinstance(row, str):
            yield Record(origin, {"prompt": row}, "a string as prompt")
        elif isinstance(row, list):
            yield Record(origin, {"messages": row}, "a list as messages")
        elif isinstance(row, ValueError):
            yield Record(origin, error=str(row))
        else:
            yield Record(origin, error="a row must be an object, a list of messages or a string")


def _with_cells(row: Any) -> Any:
    if not isinstance(row, dict):
        return row
    try:
        return cells_of(row)
    except ValueError as error:
        return error


def _record(origin: str, cells: dict[str, Any], layout: Layout) -> Record:
    if layout.problem:
        return Record(origin, error=layout.problem)
    for ours in (*MAIN, "conversation_id"):
        if ours in layout.columns and cells.get(layout.columns[ours]) is None:
            return Record(origin, error=f"its {layout.columns[ours]!r} is empty")

    values = {ours: cells[theirs] for ours, theirs in layout.columns.items() if cells.get(theirs) is not None}
    if "role" in layout.columns:
        message = {name: cells.get(name) for name in MESSAGE_FIELDS}
        message["role"] = values.pop("role", None)
        message["content"] = values.pop("content", None)
        values["messages"] = [message]
    return Record(origin, values, layout.description)


def _join_messages(records: Iterator[Record]) -> Iterator[Record]:
    """Joins neighbouring rows that share a conversation id. Other records pass through.

    An unreadable row may be a message of the conversation before or after it, so both are rejected with it.
    """
    current: Record | None = None
    current_id = None
    finished: set[str | None] = set()
    gap = None  # the origin of the previous row, if it was unreadable
    for record in records:
        if record.error:
            gap = record.origin
            yield record
            continue

        given_id = record.values.get("conversation_id")
        record_id = None if given_id is None else str(given_id).strip()
        if current and record_id == current_id:
            current.values = record.values | current.values
            current.values["messages"] += record.values["messages"]
        else:
            if current:
                yield _rejected_at(gap, current)
                finished.add(current_id)
            if record_id in finished:
                raise Ambiguous(
                    f"has the conversation {record_id!r} again at {record.origin}, which could continue it or begin "
                    "another; sort the rows by conversation, and give each an id of its own"
                )
            current = None if record_id is None else record
            current_id = record_id

        if current:
            current = _rejected_at(gap, current)
        else:
            yield record
        gap = None
    if current:
        yield _rejected_at(gap, current)


def _rejected_at(gap: str | None, conversation: Record) -> Record:
    if gap and not conversation.error:
        conversation.error = f"it may lack a message, since {gap} cannot be read"
    return conversation
