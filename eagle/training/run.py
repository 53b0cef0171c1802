"""Training as one call: check the job, get the data, distil a head."""

import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from eagle.config import DataConfig, HeadConfig, TargetConfig, TrackerConfig, TrainConfig
from eagle.data.capture import capture, is_online
from eagle.data.store import Store
from eagle.heads import Architecture, Head, new_head
from eagle.heads.eagle3 import Eagle3
from eagle.heads.layers import Layer
from eagle.outputs import RUN, WANDB, Kind
from eagle.ranks import Ranks
from eagle.target import LazyTarget, Target
from eagle.training.batches import Loader, epochs
from eagle.training.job import Job
from eagle.training.loop import Trainer
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator
from eagle.training.priming import PRIMING_TOKENS, prime_attention
from eagle.training.recipe import DEFAULT_EPOCHS
from eagle.training.state import Progress, RunFolder
from eagle.training.tracking import tracking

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
    given = LazyTarget(target if isinstance(target, Target) else TargetConfig.of(target))
    job = Job(
        given.settings,
        head or HeadConfig(),
        data or DataConfig(),
        train or TrainConfig(),
        tracker or TrackerConfig(),
        checkpoint,
        seed,
    )
    return run_job(out, job, given if given.loaded else LazyTarget(job.target))


def run_job(out: str | Path, job: Job, target: LazyTarget) -> Result:
    """Everything that can be refused is, before the target is loaded."""
    arch = job.check(target.config)
    folder, ranks = RunFolder(out), Ranks(job.target.tensor_parallel > 1)
    with ranks.claim(folder.path, *run_outputs(job)):
        progress = folder.open(job.settings(ranks.count), target, job.start.digest if job.start else None)
        if progress.finished and folder.saved_head():
            log.info("Reusing the finished run in %s", folder.path)
        else:
            _train(job, target, arch, folder, progress, ranks)
    return Result(folder.head, progress, target.loaded)


def run_outputs(job: Job) -> list[Kind]:
    """What the job writes into `out` itself. Its store has a folder, and a claim, of its own."""
    return [RUN, WANDB] if job.tracker.kind == "wandb" else [RUN]


def _train(job: Job, lazy: LazyTarget, arch: Architecture, folder: RunFolder, progress: Progress, ranks: Ranks) -> None:
    if job.store:
        lazy.check(job.store.manifest, job.store.folder, "give the target that wrote it, or capture again")
    store = job.store or _own_store(job, lazy, arch, folder, ranks)
    target = lazy.load()
    loader = Loader(store, target, arch.taps, job.data.max_rejects)
    head = _first_head(job, arch, loader)
    recipe = folder.recipe(job.train, head.arch, warm=job.start is not None)
    objective = Objective(head, target, recipe, compute_dtype(job.train.precision, target.device))
    _announce(objective, store)

    accelerator = start_accelerator(target.device, job.tracker, folder.path)
    optimiser = Optimiser(accelerator, objective, job.train)
    if latest := folder.latest():
        log.info("Continuing from step %d", progress.step)
        optimiser.load(latest)
    settings = job.settings(ranks.count)
    identities = {"identity": asdict(target.identity), "start": job.start.digest if job.start else None}
    ranks.wait()
    if ranks.main:
        folder.begin(settings | identities, progress)
    with tracking(accelerator, job.tracker, settings, folder.path):
        start = job.start.provenance() if job.start else None
        Trainer(objective, optimiser, loader, folder, job.train, progress, settings | identities, ranks, start).run()


def _own_store(job: Job, target: LazyTarget, arch: Architecture, folder: RunFolder, ranks: Ranks) -> Store:
    """The run's data. Left to itself, the target writes about as much as the run has time to learn from."""
    data, train = job.data, job.train
    final_tap = target.config.get_text_config().num_hidden_layers
    taps = [] if is_online(data) else sorted({*arch.taps, final_tap})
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
    if job.start:
        head = job.start.load(target, share_output=False)
    else:
        head = new_head(arch, target, counts, job.train.random_output)
    if isinstance(head, Eagle3) and job.train.prime and not job.start:
        prime_attention(head, loader.load(split, next(epochs(split.lengths, PRIMING_TOKENS, job.seed))))
    for layer in head.modules():
        if isinstance(layer, Layer):
            layer.checkpointing = job.train.gradient_checkpointing
    return head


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
