"""CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice

from eagle.target.messages import normal_key

SEPARATORS = ",;\t|"


def read_table(lines: Iterator[str], known: Collection[str]) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Each row with its number, or the reason why it is unusable.

    The header is the first line that names a `known` column, so titles above it do no harm.
    """
    top = list(islice(lines, 20))
    cells_of = [[normal_key(cell.strip(' "')) for cell in re.split(f"[{SEPARATORS}]", line)] for line in top]
    named = (number for number, cells in enumerate(cells_of) if any(cell in known for cell in cells))
    start = next(chain(named, (number for number, cells in enumerate(cells_of) if any(cells))), None)
    if start is None:
        return
    separator = max(SEPARATORS, key=top[start].count)
    csv.field_size_limit(2**31 - 1)
    text = (f"{line}\n" for line in chain(top[start:], lines))
    table = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        columns = next(table)
        names = [normal_key(column) for column in columns]
        if twice := [name for name in names if name in known and names.count(name) > 1]:
            raise ValueError(f"it has two columns named {twice[0]!r}")
        needed = max((index + 1 for index, name in enumerate(names) if name in known), default=0)
        for number, cells in enumerate(table, start + 2):
            if not any(cell.strip() for cell in cells) or cells == columns:
                continue
            if len(cells) < needed:
                yield number, ValueError(f"it has only {len(cells)} of {needed} cells")
            elif any(cell.strip() for cell in cells[len(columns) :]):
                yield number, ValueError(f"it has more cells than columns; quote text that has {separator!r}")
            else:
                yield number, dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"a quotation mark in row {number + 1} is unclosed or not doubled ({error})") from error
