"""Taking a folder for the length of a command, and making room in it without losing anything."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from eagle.errors import Refusal, not_made_here
from eagle.outputs.kinds import Kind

LOCK = ".drafthead.lock"
POLL_SECONDS = 0.2


@contextmanager
def claim(folder: Path, *kinds: Kind, wait: bool = False) -> Iterator[None]:
    """Lock `folder`, and refuse if someone else's file has a name that one of `kinds` may write.

    A folder that another command holds is refused too, unless `wait` is set. Claims by one thread nest. The claim
    leaves nothing behind: no lock file, and no folder that it made and that stayed empty.
    """
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with _locked(folder, wait):
            for kind in kinds:
                if others := kind.in_the_way(folder):
                    raise not_made_here(others[0])
            yield
    finally:
        with suppress(OSError):  # it is not empty
            for path in new_folders:
                path.rmdir()


def keep_earlier(folder: Path, kind: Kind) -> Path | None:
    """Move the folder's result of this kind, if it has one, into a new `earlier-N` inside it. Returns that."""
    if not (files := kind.made(folder)):
        return None
    earlier = next(path for number in count(1) if not (path := folder / f"earlier-{number}").exists())
    earlier.mkdir()
    for file in reversed(files):  # the record goes last, since it vouches for what is still there
        file.rename(earlier / file.name)
    return earlier


def original_folder(folder: Path) -> Path:
    """Where the result in this folder was written, which is what its relative paths start from."""
    return folder.parent if re.fullmatch(r"earlier-\d+", folder.name) else folder


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    path = folder.resolve() / LOCK
    lock = FileLock(path, is_singleton=True)
    while not _acquire(lock):
        if not wait:
            raise Refusal(f"another command is writing to {folder}; wait for it to end, or use another out")
        time.sleep(POLL_SECONDS)
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows removes it on release instead
                path.unlink()
        lock.release()


def _acquire(lock: FileLock) -> bool:
    Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True
