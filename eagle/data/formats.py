"""The rows of one file. They are streamed, so nothing is cached on disk."""

import glob
import json
import logging
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from eagle.data.tables import read_table
from eagle.errors import UserError

# Where to find a row, and the row as it was read or a ValueError that says why it could not be.
RawRow = tuple[str, Any]

FORMATS = {
    ".jsonl": "lines",
    ".ndjson": "lines",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
}
ENCODING = "utf-8-sig"


def file_format(path: Path) -> str | None:
    unpacked = Path(path.name.lower().removesuffix(".gz"))
    return FORMATS.get(unpacked.suffix)


def numbered(label: str, rows: Iterable[Any]) -> Iterator[RawRow]:
    for number, row in enumerate(rows, 1):
        yield f"{label} {number}", row


def read_file(path: Path, columns: Collection[str]) -> Iterator[RawRow]:
    """`columns` are the names that help to find a table's header."""
    try:
        yield from _rows(path, columns)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except (EOFError, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged; copy or download it again ({error})") from error
    except (ValueError, OSError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} cannot be read: {cause}") from error


def _rows(path: Path, columns: Collection[str]) -> Iterator[RawRow]:
    kind = file_format(path)
    if kind == "parquet":
        yield from numbered(f"{path.name} row", _parquet_rows(path))
    elif kind == "csv":
        for number, row in read_table(_text(path, "line"), columns):
            yield f"{path.name} row {number}", row
    elif kind == "text":
        for origin, line in _lines(path):
            yield origin, {"text": line.strip()}
    elif (rows := _document_rows(path)) is not None:
        yield from numbered(f"{path.name} row", rows)
    else:
        for origin, line in _lines(path):
            yield origin, _parse(line)


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from datasets import IterableDataset

    def hide(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    # `datasets` logs a damaged file before it raises, which would give the cause twice.
    library_log = logging.getLogger("datasets.packaged_modules.parquet.parquet")
    library_log.addFilter(hide)
    try:
        yield from IterableDataset.from_parquet(_pattern(path), batch_size=256)
    finally:
        library_log.removeFilter(hide)


def _pattern(path: Path) -> str:
    return glob.escape(str(path.resolve()))


def _text(path: Path, unit: str) -> Iterator[str]:
    """Each "line", or the whole "document", with universal newlines."""
    from datasets import IterableDataset

    for row in IterableDataset.from_text(_pattern(path), sample_by=unit, encoding=ENCODING, chunksize=1 << 20):
        yield row["text"]


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, each with its origin."""
    for origin, line in numbered(f"{path.name} line", _text(path, "line")):
        line = line.removeprefix("\ufeff")  # joined files have a byte order mark at each joint
        if line.strip():
            yield origin, line


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return UserError(f"not valid JSON: {error}")


def _document_rows(path: Path) -> list[Any] | None:
    """The rows of a file that is one JSON value, or None if it has one a line. Either turns up under either suffix."""
    if file_format(path) != "json":
        _, first_line = next(_lines(path), ("", ""))
        if first_line.strip() not in ("[", "[{"):
            return None
    try:
        value = json.loads(next(_text(path, "document"), ""))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        return value["data"]
    return value if isinstance(value, list) else [value]
