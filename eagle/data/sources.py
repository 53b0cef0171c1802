"""Finds the rows of a file, a folder, a saved data set or a hub data set."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from eagle.config import SourceConfig
from eagle.data.formats import FORMATS, RawRow, file_format, numbered, read_file
from eagle.data.splits import card_names_files, chosen_slices, files_by_card, files_by_name
from eagle.errors import UserError
from eagle.outputs import files_made_in

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
TEST_WORDS = {"test", "validation", "valid", "val", "dev", "eval"}


@dataclass
class Part:
    """Rows that belong together, and so are read in one way: those of a file, a split or a slice."""

    name: str
    rows: Iterator[RawRow]


def open_source(source: SourceConfig, columns: Collection[str]) -> list[Part]:
    """Checks at once that the source and its split exist; the rows come lazily.

    `columns` are the names that help to find a table's header.
    """
    name = str(source.path)
    path = Path(name).expanduser()
    if not path.exists():
        if file_format(path) or not HUB_NAME.fullmatch(name):
            raise UserError(f"{source.section}.path={name} does not exist")
        return _data_set_parts(source, _load_splits(source, name))
    if _saved_to_disk(path):
        return _data_set_parts(source, _saved_splits(source, path))
    if path.is_file():
        _refuse_subset(source)
        return _file_parts(source, {"train": _files(path)}, columns)
    if not (source.split or source.subset):
        return _file_parts(source, {"train": _unsplit_files(source, path)}, columns)
    if not _folder_files(path):  # `datasets` reads more kinds of file, such as Arrow and zstd
        return _data_set_parts(source, _load_splits(source, str(path)))
    return _file_parts(source, _folder_splits(source, path.resolve()), columns)


def digest(source: SourceConfig) -> str | None:
    """Tells whether local data is still what a run began with."""
    path = Path(source.path or "").expanduser()
    if not (source.path and path.exists()):
        return None
    files = sorted(path.rglob("*.arrow")) if _saved_to_disk(path) else _files(path)
    total = hashlib.blake2b(digest_size=8)
    for file in files:
        with file.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "blake2b").digest())
    return total.hexdigest()


def _folder_files(folder: Path) -> list[Path]:
    """The data files in a folder, at any depth. A command's `out` may lie among them, and is not data."""
    made: set[Path] = set()
    files = []
    for path in [folder, *sorted(folder.rglob("*"))]:  # a folder comes before what it holds
        hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        if hidden or not made.isdisjoint((path, *path.parents)):
            continue
        if path.is_dir():
            made.update(files_made_in(path))
        elif file_format(path) and path.is_file() and not path.name.lower().startswith(("readme", "license")):
            files.append(path)
    return files


def _files(path: Path) -> list[Path]:
    if path.is_dir() and (files := _folder_files(path)):
        return files
    if path.is_file() and file_format(path):
        return [path]
    raise UserError(f"{path} is not, and does not hold, a file of a known kind ({', '.join(FORMATS)})")


def _unsplit_files(source: SourceConfig, folder: Path) -> list[Path]:
    files = _files(folder)
    words = set()
    for file in files:
        words.update(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))
    if "train" in words and words & TEST_WORDS:
        key = f"{source.section}.split"
        raise UserError(f"{source.path} holds several splits; choose one with {key}=train or the like")
    return files


def _folder_splits(source: SourceConfig, folder: Path) -> dict[str, list[Path]]:
    files = _files(folder)
    with _naming_the_source(source):
        if card_names_files(folder):
            return files_by_card(folder, files, source.subset)
    _refuse_subset(source)
    return files_by_name(folder, files)


def _file_parts(source: SourceConfig, splits: dict[str, list[Path]], columns: Collection[str]) -> list[Part]:
    def rows_of(split: str) -> Iterator[RawRow]:
        return chain.from_iterable(read_file(file, columns) for file in splits[split])

    def count_rows(split: str) -> int:
        return sum(1 for _ in rows_of(split))

    parts = []
    for chosen in chosen_slices(source, splits, count_rows):
        if chosen.whole:
            parts += [Part(str(file), read_file(file, columns)) for file in splits[chosen.split]]
        else:
            parts.append(Part(str(source.path), islice(rows_of(chosen.split), chosen.start, chosen.stop)))
    return parts


def _saved_to_disk(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _saved_splits(source: SourceConfig, path: Path) -> dict[str, Any]:
    import datasets

    _refuse_subset(source)
    with _naming_the_source(source):
        saved = datasets.load_from_disk(str(path))
    if isinstance(saved, dict):
        return saved
    # A single data set remembers the split that it was taken from, with any slice.
    name = re.split(r"[\[+]", str(saved.split or "train"))[0]
    return {name: saved}


def _load_splits(source: SourceConfig, name: str) -> dict[str, Any]:
    import datasets

    with _naming_the_source(source):
        return datasets.load_dataset(name, source.subset, streaming=source.streaming)


def _data_set_parts(source: SourceConfig, splits: dict[str, Any]) -> list[Part]:
    def rows_of(split: str, label: str) -> Iterator[RawRow]:
        with _naming_the_source(source):
            yield from numbered(f"{label} row", splits[split])

    def count_rows(split: str) -> int:
        data_set = splits[split]
        if hasattr(data_set, "__len__"):
            return len(data_set)
        stated = (data_set.info.splits or {}).get(split)
        if stated and stated.num_examples:
            return stated.num_examples
        return sum(1 for _ in rows_of(split, split))

    slices = chosen_slices(source, splits, count_rows)
    parts = []
    for chosen in slices:
        label = f"{source.path} {chosen.split}" if len(slices) > 1 else str(source.path)
        parts.append(Part(label, islice(rows_of(chosen.split, label), chosen.start, chosen.stop)))
    return parts


def _refuse_subset(source: SourceConfig) -> None:
    if source.subset not in (None, "default"):  # the name that `datasets` gives to the only one
        raise UserError(f"{source.path} has no subsets; leave out {source.section}.subset={source.subset}")


@contextmanager
def _naming_the_source(source: SourceConfig) -> Iterator[None]:
    """Turns whatever `datasets` raises into one line."""
    try:
        yield
    except Exception as error:  # the hub client, the network and each format raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{source.section}.path={source.path} is no file or data set that loads: {cause}") from error
