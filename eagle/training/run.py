"""Training as one call: check the job, get the data, distil a head."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from eagle.config import DataConfig, HeadConfig, TargetConfig, TrackerConfig, TrainConfig
from eagle.data.capture import capture, is_online
from eagle.data.store import Store, check_target
from eagle.heads import Architecture, Head, new_head
from eagle.heads.eagle3 import Eagle3
from eagle.heads.layers import Layer
from eagle.ranks import Ranks
from eagle.target import Target, load_target, read_config
from eagle.training.batches import Loader, epochs
from eagle.training.job import Job
from eagle.training.loop import Trainer
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator
from eagle.training.priming import PRIMING_TOKENS, prime_attention
from eagle.training.recipe import DEFAULT_EPOCHS
from eagle.training.state import Progress, RunFolder

log = logging.getLogger(__name__)


@dataclass
class Result:
    head: Path  # the folder of the best head, for `Engine.from_pretrained`
    progress: Progress
    target: Target | None  # still loaded, unless the run was already finished


def train(
    out: str | Path,
    target: str | TargetConfig | Target | None = None,
    head: HeadConfig | None = None,
    data: DataConfig | None = None,
    train: TrainConfig | None = None,
    tracker: TrackerConfig | None = None,
    checkpoint: str | Path | None = None,
    seed: int = 0,
) -> Result:
    """Distil a head into `out`/head, starting from `checkpoint` if given. The same call again continues the run."""
    loaded = target if isinstance(target, Target) else None
    source = replace(target.settings, name=target.name) if isinstance(target, Target) else TargetConfig.of(target)
    job = Job(
        source,
        head or HeadConfig(),
        data or DataConfig(),
        train or TrainConfig(),
        tracker or TrackerConfig(),
        checkpoint,
        seed,
    )
    return run_job(out, job, (lambda: loaded) if loaded else None, loaded and loaded.config)


def run_job(out: str | Path, job: Job, load: Callable[[], Target] | None = None, config: Any = None) -> Result:
    """`load` gives the target, if there is anything to train; `config` is the target's, if it is not on disk."""
    arch = job.check(config or read_config(job.target))
    folder, ranks = RunFolder(out), Ranks(job.target.tensor_parallel > 1)
    settings = job.settings(ranks.count)
    progress = folder.open(settings)
    if progress.finished and (folder.head / "config.json").exists():
        log.info("Reusing the finished run in %s", folder.path)
        return Result(folder.head, progress, load() if load and config else None)

    loaded = load() if load else load_target(job.target)
    store = job.store or _own_store(job, loaded, arch, folder, ranks)
    check_target(store.manifest, loaded, store.folder)
    loader = Loader(store, loaded, arch.taps, job.data.max_rejects)
    module = _first_head(job, arch, loader)
    objective = Objective(
        module, loaded, folder.recipe(job.train, module.arch), compute_dtype(job.train.precision, loaded.device)
    )
    _announce(objective, store)

    accelerator = start_accelerator(loaded.device, job.tracker, folder.path)
    optimiser = Optimiser(accelerator, objective, job.train)
    if latest := folder.latest():
        log.info("Continuing from step %d", progress.step)
        accelerator.load_state(str(latest))
    ranks.wait()
    if ranks.main:
        folder.begin(settings, progress)
    with _tracking(accelerator, job.tracker, settings, folder):
        Trainer(objective, optimiser, loader, folder, job.train, progress, settings, ranks).run()
    return Result(folder.head, progress, loaded)


def _own_store(job: Job, target: Target, arch: Architecture, folder: RunFolder, ranks: Ranks) -> Store:
    """The run's data. Left to itself, the target writes about as much as the run has time to learn from."""
    data, train = job.data, job.train
    taps = [] if is_online(data) else sorted({*arch.taps, target.final})
    conversations = None
    if train.max_steps:
        tokens = train.max_steps * train.batch_tokens * train.accumulation * ranks.replicas
        conversations = math.ceil(tokens / DEFAULT_EPOCHS / data.max_new_tokens) + 8
    return capture(target, data, taps, folder.store, job.seed, conversations, train.minutes)


def _first_head(job: Job, arch: Architecture, loader: Loader) -> Head:
    """The head as it is before step 1."""
    target, split = loader.target, loader.store.train
    torch.manual_seed(job.seed)
    counts = split.token_counts(arch.vocab_size)
    head = job.start.load(target) if job.start else new_head(arch, target, counts, job.train.random_output)
    if isinstance(head, Eagle3) and job.train.prime and not job.start:
        prime_attention(head, loader.load(split, next(epochs(split.lengths, PRIMING_TOKENS, job.seed))))
    head.trained_length = max(head.trained_length or 0, int(split.lengths.max()))
    for layer in head.modules():
        if isinstance(layer, Layer):
            layer.checkpointing = job.train.gradient_checkpointing
    return head


@contextmanager
def _tracking(
    accelerator: Accelerator, tracker: TrackerConfig, settings: dict[str, Any], folder: RunFolder
) -> Iterator[None]:
    wandb = {"dir": str(folder.path), "name": tracker.name}
    # TensorBoard takes only flat settings.
    accelerator.init_trackers(tracker.project, settings if tracker.kind == "wandb" else None, {"wandb": wandb})
    try:
        yield
    finally:
        for opened in accelerator.trackers:
            opened.finish()


def _announce(objective: Objective, store: Store) -> None:
    arch, counts = objective.head.arch, store.train.token_counts(objective.head.arch.vocab_size)
    log.info(
        "Training an %s head of width %d (%.1fM trained parameters) in %s on %s supervised tokens, "
        "of which its vocabulary of %s covers %.1f%%",
        arch.kind,
        arch.hidden_size,
        sum(p.numel() for p in objective.parameters() if p.requires_grad) / 1e6,
        str(objective.dtype).removeprefix("torch."),
        f"{counts.sum():,}",
        f"{arch.draft_vocab_size:,}",
        100 * counts[objective.head.target_ids().cpu()].sum() / counts.sum(),
    )
