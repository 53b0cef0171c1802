"""Splits as `datasets` has them: which of a folder's files make each, and which rows `train[:10%]+test` takes."""

import glob
import re
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eagle.config import SourceConfig
from eagle.errors import UserError

SHARD = re.compile(r"data/(?P<split>\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names files


@dataclass(frozen=True)
class Slice:
    """Rows `start` to `stop` of a split. A `stop` of None is its end."""

    split: str
    start: int = 0
    stop: int | None = None

    @property
    def whole(self) -> bool:
        return self.start == 0 and self.stop is None


def chosen_slices(source: SourceConfig, names: Collection[str], count_rows: Callable[[str], int]) -> list[Slice]:
    """What `source.split` asks for, of the splits in `names`."""
    spec = source.split or ("train" if len(names) > 1 else next(iter(names)))
    if spec in names:
        return [Slice(spec)]
    if spec == "all":
        return [Slice(name) for name in names]

    from datasets import ReadInstruction

    key = f"{source.section}.split"
    try:
        instruction = ReadInstruction.from_spec(spec.strip())
    except ValueError as error:
        raise UserError(f"{key}={spec} is not like train, train[:100], train[:10%] or train+test ({error})") from error

    lengths: dict[str, int] = {}
    for term in spec.split("+"):
        name, _, bounds = term.strip().partition("[")
        if name not in names:
            raise UserError(f"{source.path} has no split {name!r}; set {key} to one of {list(names)}, or leave it out")
        # Counting can take a pass over the data, and only a share or a bound from the end needs it.
        if "%" in bounds or "-" in bounds:
            lengths[name] = count_rows(name)
        lengths.setdefault(name, sys.maxsize)

    slices = []
    for span in instruction.to_absolute(lengths):
        stop = None if span.to == lengths[span.splitname] else span.to
        slices.append(Slice(span.splitname, span.from_, stop))
    return slices


def files_by_name(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """The split of each of `files`, from its name or its folder's.

    These are the rules of `datasets`, but applied to `files` alone: a run's `train_log.jsonl` must not make a split.
    """
    from datasets import data_files

    shards: dict[str, list[Path]] = {}
    for file in files:
        if match := SHARD.fullmatch(file.relative_to(folder).as_posix()):
            shards.setdefault(match["split"], []).append(file)
    if shards:
        usual = [str(name) for name in data_files.DEFAULT_SPLITS if name in shards]
        return {name: shards[name] for name in (*usual, *shards)}

    rules = (
        data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME,
        data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME,
        data_files.DEFAULT_PATTERNS_ALL,
    )
    for rule in rules:
        splits = {}
        for name, patterns in rule.items():
            matched: set[Path] = set()
            for pattern in patterns:
                with suppress(FileNotFoundError):
                    matched.update(map(Path, data_files.resolve_pattern(pattern, glob.escape(str(folder)))))
            if members := [file for file in files if file in matched]:
                splits[str(name)] = members
        if splits:
            return splits
    return {"train": files}


def card_names_files(folder: Path) -> bool:
    """Whether the folder's README.md lays out its subsets and splits, as a data set card can."""
    from huggingface_hub import DatasetCard

    readme = folder / "README.md"
    return readme.is_file() and bool(DatasetCard.load(readme).data.get("configs"))


def files_by_card(folder: Path, files: list[Path], subset: str | None) -> dict[str, list[Path]]:
    """The split of each of `files` in a subset, from the folder's data set card."""
    from datasets import load_dataset_builder

    known = set(files)
    splits = {}
    for name, listed in load_dataset_builder(str(folder), subset).config.data_files.items():
        splits[str(name)] = [file for file in map(Path, listed) if file in known]
    return splits
