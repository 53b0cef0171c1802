"""Capture fills a store shard by shard. Shards do not depend on each other, so a killed capture resumes exactly."""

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
from eagle.decoding.seeds import derive_seed
from eagle.errors import Refusal, UserError
from eagle.files import changed_settings, check_version, free_bytes, read_json, write_json, write_lines, write_text
from eagle.outputs import STORE
from eagle.ranks import Ranks, join_ranks
from eagle.target import LazyTarget, Target

log = logging.getLogger(__name__)

DEFAULT_CONVERSATIONS = 2048  # the most that the target writes unless data.limit says otherwise
GIB = 2**30
TOKEN_AND_MASK_BYTES = 5  # an int32 and a bool


def data_settings(data: DataConfig) -> dict[str, Any]:
    """Return the settings that fix the contents of a store, with a digest of each source."""
    settings = asdict(data)
    settings["contents"] = [digest(source) for source, _ in sources(data)]
    return {key: value for key, value in settings.items() if key not in ("max_gib", "max_rejects", "streaming")}


def is_online(data: DataConfig) -> bool:
    """Return whether training computes features as it goes, and stores only tokens."""
    if data.online is None:
        return bool(sources(data))
    return data.online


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
    if isinstance(target, Target):
        target = LazyTarget(target)
    folder = Path(out).expanduser()
    ranks = join_ranks(target.settings.tensor_parallel > 1)
    with ranks.claim(folder, STORE):
        settings = {
            "data": data_settings(data),
            "taps": list(taps),
            "seed": seed,
            "template_args": target.settings.template_args,
            "quantize": target.settings.quantize,
        }
        manifest = _existing_manifest(folder, settings, target)
        if manifest and manifest["shards"] is not None:
            log.info("Reusing the data in %s", folder)
            return Store(folder)

        loaded = target.load()
        if manifest is None:
            manifest = {
                "format_version": VERSION,
                **loaded.record(),
                "final_tap": loaded.final_tap,
                "settings": settings,
                "shards": None,
            }
        if sources(data) or data.limit:
            conversations = data.limit
            minutes = data.minutes
        else:
            conversations = min(conversations or DEFAULT_CONVERSATIONS, DEFAULT_CONVERSATIONS)
            minutes = data.minutes or minutes
        writer = Writer(loaded, data, taps)
        _Capture(writer, folder, seed, conversations, minutes).run(manifest, ranks)
    return Store(folder)


def _existing_manifest(folder: Path, settings: dict[str, Any], target: LazyTarget) -> dict[str, Any] | None:
    """Return the manifest of the store in `folder`, or None if it has no data yet.

    A store that was made with other settings or another target is refused.
    """
    if not _shard_files(folder):
        return None
    manifest = read_json(folder / MANIFEST)
    check_version(manifest.get("format_version"), VERSION, folder)
    changes = changed_settings({"quantize": None} | manifest["settings"], settings)  # older stores are all exact
    if changes:
        raise Refusal(f"{folder} holds a store made with other settings ({'; '.join(changes)}); use another out")
    target.check(manifest, folder)
    return manifest


def _shard_files(folder: Path) -> list[Path]:
    return [path for path in STORE.made(folder) if path.suffix == ".safetensors"]


class _Capture:
    """A capture writes the shards that a store still lacks, until its conversations or its minutes run out."""

    def __init__(
        self, writer: Writer, folder: Path, seed: int, conversations: int | None, minutes: float | None
    ) -> None:
        self.writer = writer
        self.data = writer.data
        self.folder = folder
        self.seed = seed
        self.total_conversations = conversations
        self.minutes = minutes
        feature_bytes = len(writer.taps) * writer.target.config.hidden_size * writer.dtype.itemsize
        self.bytes_per_token = TOKEN_AND_MASK_BYTES + feature_bytes
        self.bytes_written = sum(path.stat().st_size for path in _shard_files(folder))
        self.unreadable = Rejects(quiet=True)

    def run(self, manifest: dict[str, Any], ranks: Ranks) -> None:
        """Write the store. The manifest lists its shards only at the end, which marks it as finished."""
        for line in describe_sources(self.data):
            log.info("%s", line)
        self._survey()
        ranks.wait()
        if ranks.main:
            write_json(self.folder / MANIFEST, manifest)
        ranks.wait()  # the manifest must be there first, to vouch for the shards
        self._write_shards(ranks)
        ranks.wait()
        names = [path.stem for path in _shard_files(self.folder) if path.stem != HELDOUT]
        self._report_rejects(names, ranks.main)
        if ranks.main:
            write_json(self.folder / MANIFEST, manifest | {"shards": names})
        ranks.wait()

    def _survey(self) -> None:
        """Check, before the target does any work, that the rows are usable and that the store will fit."""
        has_sources = bool(sources(self.data))
        max_tokens = 0
        if has_sources:
            rows, max_tokens = self._survey_sources()
            self.total_conversations = self.data.limit if self.minutes else rows
        elif self.total_conversations:
            longest = len(self.writer.target.chat.user_turn_start()) + PROMPT_TOKENS + self.data.max_new_tokens
            max_tokens = (self.total_conversations + self.data.heldout) * min(longest, self.writer.max_length)

        if not self.total_conversations or (self.minutes and has_sources):
            log.info("Writing data for %g minutes, at %.1f KiB a token", self.minutes, self.bytes_per_token / 1024)
            return
        max_bytes = max_tokens * self.bytes_per_token
        self._check_room(max_bytes, "up to")
        time_limit = f"for {self.minutes:g} minutes, or until there are " if self.minutes else ""
        log.info(
            "Writing %s%d conversations: up to %.2f GiB in %s",
            time_limit,
            self.total_conversations,
            max_bytes / GIB,
            self.folder,
        )

    def _survey_sources(self) -> tuple[int, int]:
        """Read through the sources. Return the number of rows read, and the most tokens that they can come to."""
        rejects = Rejects()
        rows = 0
        max_tokens = 0
        # Under a time limit the source may be endless, so only its start is looked at.
        max_rows = 1000 if self.minutes else None
        for conversation in islice(read_mix(self.data, rejects), max_rows):
            rows += 1
            try:
                max_tokens += self.writer.most_tokens(conversation)
            except ValueError as error:
                rejects.add(conversation.origin, error)
            if rows % 1000 == 0 and not self.minutes:
                self._check_room(max_tokens * self.bytes_per_token, "at least")
        rejects.check(self.data.max_rejects)
        return rows, max_tokens

    def _write_shards(self, ranks: Ranks) -> None:
        """Write this replica's share of the shards. One that exists is kept, and its recorded time counts as spent."""
        if sources(self.data):
            chunks = given_chunks(self.data, self.unreadable)
        else:
            chunks = written_chunks(self.writer, self.total_conversations or 0, self.seed)
        failed = Rejects()
        seconds = 0.0
        last_shard_seconds = 0.0
        tokens = 0
        with progress("Writing data", ranks.main) as report:
            for number, (name, get_conversations) in enumerate(chunks):
                if number % ranks.replicas != ranks.replica:
                    continue
                # The time limit is kept by not starting a shard that would pass it.
                if self.minutes and number > ranks.replicas:
                    out_of_time = seconds + last_shard_seconds > self.minutes * 60
                    if ranks.agree(out_of_time):
                        break
                path = shard_path(self.folder, name)
                if not path.exists():
                    self._write_one_shard(path, get_conversations, failed, ranks)
                self.writer.forget()

                notes = shard_notes(path)
                last_shard_seconds = notes["seconds"]
                seconds += last_shard_seconds
                tokens += notes["tokens"]
                report(self._share_done(number + 1, seconds), f"{tokens:,} tokens  {tokens / seconds:.0f} tokens/s")

    def _share_done(self, shards_done: int, seconds: float) -> float | None:
        """Return the progress towards whichever limit is nearer, or None if there is no limit."""
        shares = []
        if self.total_conversations:
            training_shards = math.ceil(self.total_conversations / self.data.shard_rows)
            shares.append(shards_done / (training_shards + 1))  # the held-out shard counts too
        if self.minutes and seconds:
            shares.append(seconds / 60 / self.minutes)
        return max(shares, default=None)

    def _write_one_shard(
        self, path: Path, get_conversations: Callable[[], list[Conversation]], failed: Rejects, ranks: Ranks
    ) -> None:
        """Turn one chunk of conversations into a shard. Those that cannot be used are added to `failed`."""
        start = time.monotonic()
        conversations = get_conversations()
        is_heldout = path.stem == HELDOUT
        failed_before = len(failed.rows)
        samples = self.writer.write(conversations, derive_seed(self.seed, path.stem), is_heldout, failed)
        failed.seen += len(conversations)
        if failed.seen >= 100:
            failed.check(max(self.data.max_rejects, 0.9))  # hopeless: do not spend hours to say so

        tokens = sum(len(sample.tokens) for sample in samples)
        new_bytes = tokens * self.bytes_per_token * ranks.replicas
        self._check_room(self.bytes_written + new_bytes, "at least")
        self.bytes_written += new_bytes

        notes = {
            "seconds": time.monotonic() - start,
            "tokens": tokens,
            "conversations": len(conversations),
            "omissions": self.writer.omissions.take(),
            "rejects": failed.rows[failed_before:],
        }
        if ranks.leads_replica:
            if is_heldout:  # these are kept as prompts too, for choosing decode settings away from any evaluation set
                prompts = [{"messages": each.messages, "tools": each.tools} for each in conversations]
                write_lines(path.with_suffix(".jsonl"), prompts)
            write_shard(path, samples, self.writer.taps, notes)
        ranks.agree(True)  # the others wait for the file

    def _report_rejects(self, shard_names: list[str], is_main: bool) -> None:
        """Say what was dropped, list every rejected row in a file, and stop if there are too many."""
        rejects = self.unreadable
        rejects.seen = len(rejects.rows)  # the readable rows are counted below, shard by shard
        omissions = Omissions()
        training_tokens = 0
        for name in (HELDOUT, *shard_names):
            notes = shard_notes(shard_path(self.folder, name))
            rejects.rows += map(tuple, notes["rejects"])
            rejects.seen += notes["conversations"]
            omissions.merge(notes.get("omissions", []))
            if name != HELDOUT:
                training_tokens += notes["tokens"]

        if is_main:
            omissions.warn()
            if rejects.rows:
                path = self.folder / "rejects.txt"
                write_text(path, "".join(f"{origin}: {reason}\n" for origin, reason in rejects.rows))
                log.warning("%d of %d rows were rejected: see %s", len(rejects.rows), rejects.seen, path)
        rejects.check(self.data.max_rejects)
        if not training_tokens:
            raise UserError(f"there is nothing to train on: no conversation fits in {self.writer.max_length} tokens")

    def _check_room(self, needed_bytes: int, bound: str) -> None:
        """Raise UserError if a store of this size would exceed the free disk space or `data.max_gib`.

        `bound` is "up to" or "at least", for the message.
        """
        free = free_bytes(self.folder) + self.bytes_written
        allowed = (self.data.max_gib or math.inf) * GIB
        if needed_bytes > min(free, allowed):
            room = f"{free / GIB:.1f} GiB of disk are free" if free < allowed else f"data.max_gib={self.data.max_gib:g}"
            raise UserError(
                f"the store needs {bound} {needed_bytes / GIB:.3g} GiB, but {room}; "
                "lower data.limit, or train with data.online=true, which stores no features"
            )
