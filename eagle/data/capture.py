"""Fills a store shard by shard. Shards do not depend on each other, so a killed capture resumes exactly."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from eagle.config import DataConfig
from eagle.console import progress
from eagle.data.chunks import given_chunks, written_chunks
from eagle.data.conversations import Conversation, Rejects
from eagle.data.mixing import describe_sources, read_mix, sources
from eagle.data.omissions import Omissions
from eagle.data.sources import digest
from eagle.data.store import HELDOUT, MANIFEST, VERSION, Store, shard_notes, shard_path, write_shard
from eagle.data.writer import PROMPT_TOKENS, Writer
from eagle.decoding.sampling import derive_seed
from eagle.errors import Refusal
from eagle.files import changed_settings, check_version, free_bytes, read_json, write_json, write_lines, write_text
from eagle.outputs import STORE
from eagle.ranks import Ranks
from eagle.target import LazyTarget, Target

log = logging.getLogger(__name__)

DEFAULT_CONVERSATIONS = 2048  # the most that the target writes unless data.limit says otherwise
GIB = 2**30


def data_settings(data: DataConfig) -> dict[str, Any]:
    """What fixes the contents of a store."""
    settings = asdict(data) | {"contents": [digest(source) for source, _ in sources(data)]}
    return {key: value for key, value in settings.items() if key not in ("max_gib", "max_rejects", "streaming")}


def is_online(data: DataConfig) -> bool:
    """Whether training computes features as it goes, and stores only tokens."""
    return bool(sources(data)) if data.online is None else data.online


def capture(
    target: Target | LazyTarget,
    data: DataConfig,
    taps: Sequence[int],
    out: str | Path,
    seed: int = 0,
    conversations: int | None = None,
    minutes: float | None = None,
) -> Store:
    """Write the store in `out`, or finish or reuse the one that is there. With no taps it holds tokens only.

    `conversations` and `minutes` bound what the target writes by itself, where `data.limit` does not.
    """
    target = LazyTarget(target) if isinstance(target, Target) else target
    folder, ranks = Path(out).expanduser(), Ranks(target.settings.tensor_parallel > 1)
    with ranks.claim(folder, STORE):
        settings = {
            "data": data_settings(data),
            "taps": list(taps),
            "seed": seed,
            "template_args": target.settings.template_args,
        }
        manifest = _begun_manifest(folder, settings, target)
        if manifest and manifest["shards"] is not None:
            log.info("Reusing the data in %s", folder)
            return Store(folder)

        loaded = target.load()
        manifest = manifest or {
            "format_version": VERSION,
            **loaded.record(),
            "final_tap": loaded.final,
            "settings": settings,
            "shards": None,
        }
        if sources(data) or data.limit:
            conversations, minutes = data.limit, data.minutes
        else:
            conversations = min(conversations or DEFAULT_CONVERSATIONS, DEFAULT_CONVERSATIONS)
            minutes = data.minutes or minutes
        _Capture(Writer(loaded, data, taps), folder, seed, conversations, minutes).run(manifest, ranks)
    return Store(folder)


def _begun_manifest(folder: Path, settings: dict[str, Any], target: LazyTarget) -> dict[str, Any] | None:
    """That of the store in `folder`, if it has any data yet. One made from anything else is refused."""
    if not _shard_files(folder):
        return None
    manifest = read_json(folder / MANIFEST)
    check_version(manifest.get("format_version"), VERSION, folder)
    if changes := changed_settings(manifest["settings"], settings):
        raise Refusal(f"{folder} holds a store made with other settings ({'; '.join(changes)}); use another out")
    target.check(manifest, folder)
    return manifest


def _shard_files(folder: Path) -> list[Path]:
    return [path for path in STORE.made(folder) if path.suffix == ".safetensors"]


class _Capture:
    def __init__(self, writer: Writer, folder: Path, seed: int, total: int | None, minutes: float | None) -> None:
        self.writer, self.data, self.folder, self.seed = writer, writer.data, folder, seed
        self.total, self.minutes = total, minutes
        self.token_bytes = 5 + len(writer.taps) * writer.target.config.hidden_size * writer.dtype.itemsize
        self.unreadable = Rejects(quiet=True)
        self.written = sum(path.stat().st_size for path in _shard_files(folder))

    def run(self, manifest: dict[str, Any], ranks: Ranks) -> None:
        for line in describe_sources(self.data):
            log.info("%s", line)
        self.survey()
        ranks.wait()
        if ranks.main:
            write_json(self.folder / MANIFEST, manifest)
        ranks.wait()  # the manifest must be there first, to vouch for the shards
        self.fill(ranks)
        ranks.wait()
        names = [path.stem for path in _shard_files(self.folder) if path.stem != HELDOUT]
        self.account(names, ranks.main)
        if ranks.main:
            write_json(self.folder / MANIFEST, manifest | {"shards": names})
        ranks.wait()

    def survey(self) -> None:
        """Before the target does any work: are the rows usable, and will the result fit?"""
        data, tokens = self.data, 0
        if sources(data):
            rejects, self.total = Rejects(), 0
            # Under a time limit the source may be endless, so only its start is looked at.
            for conversation in islice(read_mix(data, rejects), 1000 if self.minutes else None):
                self.total += 1
                try:
                    tokens += self.writer.most_tokens(conversation)
                except ValueError as error:
                    rejects.add(conversation.origin, error)
                if self.total % 1000 == 0 and not self.minutes:
                    self._check_room(tokens * self.token_bytes, "at least")
            rejects.check(data.max_rejects)
            self.total = data.limit if self.minutes else self.total
        elif self.total:
            longest = len(self.writer.target.chat.user_turn_start()) + PROMPT_TOKENS + data.max_new_tokens
            tokens = (self.total + data.heldout) * min(longest, self.writer.max_length)
        if not self.total or (self.minutes and sources(data)):
            log.info("Writing data for %g minutes, at %.1f KiB a token", self.minutes, self.token_bytes / 1024)
        else:
            self._check_room(tokens * self.token_bytes, "up to")
            bound = f"for {self.minutes:g} minutes, or until there are " if self.minutes else ""
            size = tokens * self.token_bytes / GIB
            log.info("Writing %s%d conversations: up to %.2f GiB in %s", bound, self.total, size, self.folder)

    def fill(self, ranks: Ranks) -> None:
        spent, last, tokens, failed = 0.0, 0.0, 0, Rejects()
        shards = math.ceil(self.total / self.data.shard_rows) + 1 if self.total else None
        given = sources(self.data)
        chunks = (
            given_chunks(self.data, self.unreadable)
            if given
            else written_chunks(self.writer, self.total or 0, self.seed)
        )
        with progress("Writing data", ranks.main) as report:
            for number, (name, conversations) in enumerate(chunks):
                if number % ranks.replicas != ranks.replica:
                    continue
                # The time limit is kept by not starting a shard that would pass it.
                if self.minutes and number > ranks.replicas and ranks.agree(spent + last > self.minutes * 60):
                    break
                path = shard_path(self.folder, name)
                if not path.exists():
                    self._write(path, conversations, failed, ranks)
                self.writer.forget()
                notes = shard_notes(path)
                last, spent, tokens = notes["seconds"], spent + notes["seconds"], tokens + notes["tokens"]
                shares = [(number + 1) / shards if shards else None, self.minutes and spent / 60 / self.minutes]
                report(max(filter(None, shares), default=None), f"{tokens:,} tokens  {tokens / spent:.0f} tokens/s")

    def account(self, names: list[str], main: bool) -> None:
        """Say what was dropped, list every rejected row in a file, and stop if there are too many."""
        rejects, tokens = self.unreadable, 0
        rejects.seen = len(rejects.rows)
        omissions = Omissions()
        for name in (HELDOUT, *names):
            notes = shard_notes(shard_path(self.folder, name))
            rejects.rows += map(tuple, notes["rejects"])
            rejects.seen += notes["conversations"]
            tokens += notes["tokens"] * (name != HELDOUT)
            omissions.merge(notes.get("omissions", []))
        if main:
            omissions.warn()
        if rejects.rows and main:
            write_text(self.folder / "rejects.txt", "".join(f"{origin}: {reason}\n" for origin, reason in rejects.rows))
            log.warning(
                "%d of %d rows were rejected: see %s", len(rejects.rows), rejects.seen, self.folder / "rejects.txt"
            )
        rejects.check(self.data.max_rejects)
        if not tokens:
            raise ValueError(f"there is nothing to train on: no conversation fits in {self.writer.max_length} tokens")

    def _write(
        self, path: Path, conversations: Callable[[], list[Conversation]], failed: Rejects, ranks: Ranks
    ) -> None:
        start, given, before = time.monotonic(), conversations(), len(failed.rows)
        samples = self.writer.write(given, derive_seed(self.seed, path.stem), path.stem == HELDOUT, failed)
        failed.seen += len(given)
        if failed.seen >= 100:
            failed.check(max(self.data.max_rejects, 0.9))  # hopeless: do not spend hours to say so
        tokens = sum(len(sample.tokens) for sample in samples)
        self._check_room(self.written + tokens * self.token_bytes * ranks.replicas, "at least")
        self.written += tokens * self.token_bytes * ranks.replicas
        notes: dict[str, Any] = {"seconds": time.monotonic() - start, "tokens": tokens, "conversations": len(given)}
        notes["omissions"] = self.writer.omissions.take()
        if ranks.leads_replica:
            if path.stem == HELDOUT:  # as prompts too, for choosing decode settings away from any evaluation set
                write_lines(path.with_suffix(".jsonl"), ({"messages": c.messages, "tools": c.tools} for c in given))
            write_shard(path, samples, self.writer.taps, notes | {"rejects": failed.rows[before:]})
        ranks.agree(True)  # the others wait for the file

    def _check_room(self, need: int, bound: str) -> None:
        free, allowed = free_bytes(self.folder) + self.written, (self.data.max_gib or math.inf) * GIB
        if need > min(free, allowed):
            room = f"{free / GIB:.1f} GiB of disk are free" if free < allowed else f"data.max_gib={self.data.max_gib:g}"
            raise ValueError(
                f"the store needs {bound} {need / GIB:.3g} GiB, but {room}; "
                "lower data.limit, or train with data.online=true, which stores no features"
            )
