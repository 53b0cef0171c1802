"""One point of a sweep.

Stores, heads and points lie side by side in the sweep's folder, each named after what decides it. So points share
whatever they have in common, in any order and under any launcher, and a rerun finds what is finished.
"""

import hashlib
import json
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from eagle.config import DataConfig, DecodeConfig
from eagle.data.capture import capture, data_settings, is_online
from eagle.decoding import Engine
from eagle.evaluation.prompts import Prompts
from eagle.heads import Checkpoint
from eagle.heads.architecture import default_taps
from eagle.target import Target, load_target, read_config
from eagle.target.loading import canonical_name
from eagle.training.job import Job
from eagle.training.run import run_job

log = logging.getLogger(__name__)

Measure = Callable[[Engine, Path, Path], object]  # an engine, its head's folder, and the point's


def run_point(
    out: Path, job: Job, prompts: Prompts, decode: DecodeConfig, settings: dict[str, Any], measure: Measure | None
) -> None:
    """Train a head, unless `job` names a checkpoint, and measure it. `settings` are all of the point's."""
    config = read_config(job.target)
    arch, target = job.check(config), cache(lambda: load_target(job.target))
    given = job.start.config if job.start else job.settings(1)
    point = _folder(out, "point", settings, given, [conversation.messages for conversation in prompts.conversations])
    if (point / "metrics.json").exists():
        log.info("Skipping %s, which is finished", point)
        return
    try:
        if job.start:
            head = job.start.folder
        else:
            # Every head's default taps are stored, so that EAGLE-1 and EAGLE-3 learn from the same store.
            layers = config.get_text_config().num_hidden_layers
            taps = [] if is_online(job.data) else sorted({*arch.taps, *default_taps(layers), layers})
            shared = job if job.store else replace(job, data=_shared_store(out, job, taps, target))
            with _lock(run := _folder(out, "head", shared.settings(1))):
                head = run_job(run, shared, target).head
        if measure:
            measure(Engine(target(), Checkpoint(head).load(target()), decode), head, point)
        (point / "error.txt").unlink(missing_ok=True)
    except Exception as error:
        point.mkdir(parents=True, exist_ok=True)
        (point / "error.txt").write_text(f"{json.dumps(settings)}\n\n{traceback.format_exc()}", "utf-8")
        log.warning("%s failed: %s", point, error)
        raise


def _shared_store(out: Path, job: Job, taps: list[int], target: Callable[[], Target]) -> DataConfig:
    """It is written with seed 0, so a point's seed changes only its training."""
    model = canonical_name(job.target), job.target.dtype, job.target.template_args
    with _lock(folder := _folder(out, "store", model, data_settings(job.data), taps)):
        capture(target(), job.data, taps, folder)
    return DataConfig(path=str(folder), max_rejects=job.data.max_rejects)


def _folder(out: Path, kind: str, *identity: Any) -> Path:
    return out / f"{kind}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]}"


def _lock(folder: Path) -> FileLock:
    """A point that needs what another is still making waits for it."""
    return FileLock(folder.with_name(f".{folder.name}.lock"))
