"""Rows from files, folders and hub data sets. They are streamed, so nothing is cached on disk."""

import glob
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from eagle.config import SourceConfig
from eagle.data.tables import read_table

# A row as it was read, or the reason why it could not be, with where to find it.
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


def read_rows(source: SourceConfig, columns: Collection[str]) -> Iterator[RawRow]:
    """Checks at once that the source exists; the rows come lazily. `columns` help to find a table's header."""
    name = str(source.path)
    path = Path(name).expanduser()
    if path.is_file() or (path.is_dir() and not (source.split or source.subset or _saved_to_disk(path))):
        files = _files(path)
        names = {word for file in files for word in re.split(r"[^a-z]+", str(file.relative_to(path)).lower())}
        if "train" in names and names & {"test", "validation", "valid", "val", "dev", "eval"}:
            raise ValueError(f"{name} holds several splits; choose one with {source.section}.split=train or the like")
        return chain.from_iterable(_read_file(file, columns) for file in files)
    if not path.exists() and (_format(path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)):
        raise ValueError(f"{source.section}.path={name} does not exist")
    return _numbered(f"{name} row", _data_set(source, path))


def digest(source: SourceConfig) -> str | None:
    """Tells whether local data is still what a run began with."""
    path = Path(source.path or "").expanduser()
    if not (source.path and path.exists()):
        return None
    total = hashlib.blake2b(digest_size=8)
    for file in sorted(path.rglob("*.arrow")) if _saved_to_disk(path) else _files(path):
        with file.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "blake2b").digest())
    return total.hexdigest()


def _format(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _saved_to_disk(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _files(path: Path) -> list[Path]:
    def visible(file: Path) -> bool:
        hidden = any(part.startswith((".", "__")) for part in file.relative_to(path).parts)
        return file.is_file() and not hidden and not file.name.lower().startswith(("readme", "license"))

    files = [file for file in (sorted(filter(visible, path.rglob("*"))) if path.is_dir() else [path]) if _format(file)]
    if not files:
        raise ValueError(f"{path} is not, and does not hold, a file of a known kind ({', '.join(FORMATS)})")
    return files


def _data_set(source: SourceConfig, path: Path) -> Iterable[Any]:
    import datasets

    try:
        if _saved_to_disk(path):
            splits = datasets.load_from_disk(str(path))
        else:
            name = str(path) if path.exists() else source.path
            splits = datasets.load_dataset(name, source.subset, streaming=source.streaming)
    except Exception as error:  # the hub client, the network and each format raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source.section}.path={source.path} is no file or data set that loads: {cause}") from error
    if not isinstance(splits, dict):
        return splits
    split = source.split or ("train" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise ValueError(f"{source.path} has no split {split!r}; set {source.section}.split to one of {list(splits)}")
    return splits[split]


def _numbered(label: str, rows: Iterable[Any]) -> Iterator[RawRow]:
    return ((f"{label} {number}", row) for number, row in enumerate(rows, 1))


def _read_file(path: Path, columns: Collection[str]) -> Iterator[RawRow]:
    from datasets import IterableDataset

    def text(unit: str) -> Iterator[str]:
        rows = IterableDataset.from_text(pattern, sample_by=unit, encoding=ENCODING, chunksize=1 << 20)
        return (row["text"] for row in rows)

    def lines() -> Iterator[RawRow]:
        return ((place, line) for place, line in _numbered(f"{path.name} line", text("line")) if line.strip())

    def is_document() -> bool:
        return kind == "json" or next(lines(), ("", ""))[1].strip() in ("[", "[{")

    pattern, kind = glob.escape(str(path.resolve())), _format(path)
    try:
        if kind == "parquet":
            yield from _numbered(f"{path.name} row", IterableDataset.from_parquet(pattern, batch_size=256))
        elif kind == "csv":
            yield from ((f"{path.name} row {number}", row) for number, row in read_table(text("line"), columns))
        elif kind == "text":
            yield from ((place, {"text": line.strip()}) for place, line in lines())
        elif is_document() and (rows := _document(next(text("document"), ""))) is not None:
            yield from _numbered(f"{path.name} row", rows)
        else:
            yield from ((place, _parse(line)) for place, line in lines())
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _parse(line: str) -> Any:
    try:
        return json.loads(line.removeprefix("\ufeff"))  # joined files have a mark at each joint
    except (ValueError, RecursionError) as error:
        return ValueError(f"not valid JSON: {error}")


def _document(text: str) -> list[Any] | None:
    """The rows of a JSON file, or None if it is really one JSON value a line."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        return value["data"]
    return value if isinstance(value, list) else [value]
