"""Keeps what `auto` has timed on disk, so that the next process on this machine need not time it again."""

import hashlib
import json
import logging
import os
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from eagle.backends.hardware import hardware
from eagle.decoding.costs import RoundCosts
from eagle.decoding.drafter import DraftHead
from eagle.files import read_json, write_json
from eagle.target import Target

log = logging.getLogger(__name__)

VERSION = 1  # a change to what the backends cost, or to `RoundCosts`, needs another


def costs_path(target: Target, head: DraftHead | None, *settings: Any) -> Path:
    """The file for everything that the costs depend on. A head's weights do not count, only its shape."""
    machine = hardware(target.device), version("torch")
    model = target.describe() | {"target": None}
    key = json.dumps([VERSION, machine, model, head and head.describe(), settings], default=str)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = Path(os.environ.get("DRAFTHEAD_CACHE") or caches / "drafthead")
    return folder / "timings" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def load_costs(path: Path) -> RoundCosts | None:
    """None if the file is missing or damaged."""
    try:
        return RoundCosts(**read_json(path))
    except (OSError, TypeError, ValueError):
        return None


def save_costs(path: Path, costs: RoundCosts) -> None:
    try:
        write_json(path, asdict(costs))
    except OSError as error:
        log.info(
            "decode=auto will time this machine again; set DRAFTHEAD_CACHE to a writable folder (%s)", error.__cause__
        )
