"""Trains and measures one point of a sweep.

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

# Each with its section and default. They count in a folder's name only when they are set.
NEWER_KEYS: tuple[tuple[str, str, Any], ...] = (
    ("head", "options", {}),
    ("target", "quantize", None),
    ("store", "quantize", None),
    ("decode", "drafters", []),
    ("decode", "frequent_tokens", None),
)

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
    head_identity = job.start.config if job.start else _naming_settings(job.settings(processes=1))
    messages = [conversation.messages for conversation in prompts.conversations]
    point = _folder(out, "point", _naming_settings(settings), head_identity, messages)
    with claim(point, EVALUATION, FAILURE, wait=True):
        if (point / "metrics.json").exists():
            _check_finished(point, job, target)
            log.info("Skipping %s, which is finished", point)
            return
        try:
            head_folder = job.start.folder if job.start else _trained_head(out, job, arch, target)
            if measure:
                loaded = target.load()
                head = Checkpoint(head_folder).load(loaded)
                measure(Engine(loaded, head, decode), head_folder, point)
            (point / "error.txt").unlink(missing_ok=True)
        except Refusal:
            raise
        except Exception as error:
            write_text(point / "error.txt", f"{json.dumps(settings)}\n\n{traceback.format_exc()}")
            log.warning("%s failed: %s", point, error)
            raise


def _check_finished(point: Path, job: TrainingJob, target: LazyTarget) -> None:
    """Refuse a finished point that was measured with another target or head.

    A point is named after its settings, which stay the same when the files that they name change.
    """
    metrics = read_json(point / "metrics.json")
    if "identity" in metrics:
        target.check(metrics, point)
    elif not job.start:  # an older point has only the fingerprint in the head that was trained for it
        run = RunFolder(point / (metrics["training"] or "."))
        target.check(run.saved_head() or {}, point)
    if job.start:
        measured_digest = metrics["head"].get("weights", job.start.digest)
        if not same_weights(measured_digest, job.start.digest):
            raise Refusal(f"{point} was measured with another head than {job.checkpoint} is now; use another out")


def _trained_head(out: Path, job: TrainingJob, arch: Architecture, target: LazyTarget) -> Path:
    """Return the folder of the job's head, after making its store and training it if no other point has.

    A point that needs a store or a head which another is still making waits for it.
    """
    if not job.store:
        # Every head's default taps are stored, so that EAGLE-1 and EAGLE-3 learn from the same store.
        final_tap = target.final_tap
        taps = [] if is_online(job.data) else sorted({*arch.taps, *default_taps(final_tap), final_tap})
        target_identity = (target.name, job.target.dtype, job.target.template_args)
        quantization = [job.target.quantize] if job.target.quantize else []
        store = _folder(out, "store", target_identity, data_settings(job.data), taps, *quantization)
        with claim(store, wait=True):
            capture(target, job.data, taps, store)  # with seed 0, so a point's seed changes only its training
        job = replace(job, data=DataConfig(path=str(store), max_rejects=job.data.max_rejects))
    run = _folder(out, "head", _naming_settings(job.settings(processes=1)))
    with claim(run, wait=True):
        return run_job(run, job, target).head


def _naming_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings without those that change no result, so that a new key does not rename what is finished."""
    naming = copy.deepcopy(settings)
    naming.pop("plugins", None)  # what is used of them is named in other settings
    naming.get("decode", {}).pop("cache_gib", None)
    sections = naming | {"store": naming.get("data", {}).get("store") or {}}
    for section, key, unset in NEWER_KEYS:
        values = sections.get(section, {})
        if key in values and values[key] == unset:
            del values[key]
    return naming


def _folder(out: Path, kind: str, *identity: Any) -> Path:
    """Return the folder `out`/KIND-DIGEST, where the digest is that of everything in `identity`."""
    text = json.dumps(identity, sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return out / f"{kind}-{digest[:10]}"
