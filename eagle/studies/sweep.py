"""One point of a sweep.

Stores, heads and points lie side by side in the sweep's folder, each named after what decides it. So points share
whatever they have in common, in any order and under any launcher, and a rerun finds what is finished.
"""

import copy
import hashlib
import json
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle.checkpoints import Checkpoint
from eagle.config import DataConfig, DecodeConfig
from eagle.data.capture import capture, data_settings, is_online
from eagle.engine import Engine
from eagle.errors import Refusal
from eagle.evaluation.prompts import Prompts
from eagle.files import read_json, write_text
from eagle.methods.architecture import Architecture, default_taps
from eagle.outputs import EVALUATION, FAILURE, claim
from eagle.target import LazyTarget
from eagle.target.identity import same_weights
from eagle.training.job import TrainingJob
from eagle.training.run import run_job
from eagle.training.state import RunFolder

log = logging.getLogger(__name__)

Measure = Callable[[Engine, Path, Path], object]  # an engine, its head's folder, and the point's


def run_point(
    out: Path,
    job: TrainingJob,
    prompts: Prompts,
    decode: DecodeConfig,
    settings: dict[str, Any],
    measure: Measure | None,
) -> None:
    """Train a head, unless `job` names a checkpoint, and measure it. `settings` are all of the point's."""
    target = LazyTarget(job.target)
    arch = job.check(target.config)
    given = job.start.config if job.start else _for_name(job.settings(1))
    point = _folder(
        out, "point", _for_name(settings), given, [conversation.messages for conversation in prompts.conversations]
    )
    with claim(point, EVALUATION, FAILURE, wait=True):
        if (point / "metrics.json").exists():
            _check_finished(point, job, target)
            log.info("Skipping %s, which is finished", point)
            return
        try:
            head = job.start.folder if job.start else _trained_head(out, job, arch, target)
            if measure:
                measure(Engine(target.load(), Checkpoint(head).load(target.load()), decode), head, point)
            (point / "error.txt").unlink(missing_ok=True)
        except Refusal:
            raise
        except Exception as error:
            write_text(point / "error.txt", f"{json.dumps(settings)}\n\n{traceback.format_exc()}")
            log.warning("%s failed: %s", point, error)
            raise


def _check_finished(point: Path, job: TrainingJob, target: LazyTarget) -> None:
    """A point is named after its settings, which stay the same when the files that they name change."""
    metrics = read_json(point / "metrics.json")
    if "identity" in metrics:
        target.check(metrics, point)
    elif not job.start:  # an older point has only the fingerprint in the head that was trained for it
        target.check(RunFolder(point / (metrics["training"] or ".")).saved_head() or {}, point)
    if job.start and not same_weights(metrics["head"].get("weights", job.start.digest), job.start.digest):
        raise Refusal(f"{point} was measured with another head than {job.checkpoint} is now; use another out")


def _trained_head(out: Path, job: TrainingJob, arch: Architecture, target: LazyTarget) -> Path:
    """A point that needs a store or a head which another is still making waits for it."""
    if not job.store:
        # Every head's default taps are stored, so that EAGLE-1 and EAGLE-3 learn from the same store.
        layers = target.final_tap
        taps = [] if is_online(job.data) else sorted({*arch.taps, *default_taps(layers), layers})
        model = target.name, job.target.dtype, job.target.template_args
        store = _folder(out, "store", model, data_settings(job.data), taps)
        with claim(store, wait=True):
            capture(target, job.data, taps, store)  # with seed 0, so a point's seed changes only its training
        job = replace(job, data=DataConfig(path=str(store), max_rejects=job.data.max_rejects))
    run = _folder(out, "head", _for_name(job.settings(1)))
    with claim(run, wait=True):
        return run_job(run, job, target).head


def _for_name(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without those that change no result, so that a new key does not rename what is finished."""
    named = copy.deepcopy(settings)
    named.pop("plugins", None)  # what is used of them is named in other settings
    named.get("decode", {}).pop("cache_gib", None)
    for section, key in (("head", "options"), ("decode", "drafters")):
        if not named.get(section, {}).get(key, True):
            del named[section][key]
    return named


def _folder(out: Path, kind: str, *identity: Any) -> Path:
    return out / f"{kind}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]}"
