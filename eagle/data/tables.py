"""This module reads CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice

from eagle.errors import UserError
from eagle.target.messages import normal_key

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 20


def read_table(lines: Iterator[str], known: Collection[str]) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Yield each row's number with its cells by column, or with the reason why the row is unusable.

    The header is the first line that names a `known` column, so titles above it do no harm. Blank rows and
    repeats of the header are skipped.
    """
    top = list(islice(lines, HEADER_SEARCH_LINES))
    header_index = _find_header(top, known)
    if header_index is None:
        return
    separator = max(SEPARATORS, key=top[header_index].count)
    csv.field_size_limit(2**31 - 1)
    text = (f"{line}\n" for line in chain(top[header_index:], lines))
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    number = header_index + 1  # of the last row that was read, counting from 1
    try:
        columns = next(reader)
        needed = _count_needed_cells(columns, known)
        for cells in reader:
            number += 1
            if _is_blank(cells) or cells == columns:
                continue
            if len(cells) < needed:
                yield number, ValueError(f"it has only {len(cells)} of {needed} cells")
            elif not _is_blank(cells[len(columns) :]):
                yield number, ValueError(f"it has more cells than columns; quote text that has {separator!r}")
            else:
                yield number, dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"a quotation mark in row {number + 1} is unclosed or not doubled ({error})") from error


def _find_header(lines: list[str], known: Collection[str]) -> int | None:
    """Return the index of the first line that names a known column, or else of the first that names anything."""
    first_filled = None
    for index, line in enumerate(lines):
        cells = re.split(f"[{SEPARATORS}]", line)
        names = [normal_key(cell.strip(' "')) for cell in cells]
        if any(name in known for name in names):
            return index
        if first_filled is None and any(names):
            first_filled = index
    return first_filled


def _count_needed_cells(columns: list[str], known: Collection[str]) -> int:
    """Return how many cells a row needs to reach the last known column. Raise UserError if one occurs twice."""
    names = [normal_key(column) for column in columns]
    needed = 0
    for index, name in enumerate(names):
        if name in known:
            if names.count(name) > 1:
                raise UserError(f"it has two columns named {name!r}")
            needed = index + 1
    return needed


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
