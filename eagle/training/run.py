"""Training as one call: check the job, get the data, distil a head."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from eagle.backends.tuning import can_compile
from eagle.config import DataConfig, HeadConfig, TargetConfig, TrackerConfig, TrainConfig
from eagle.data.capture import capture, is_online
from eagle.data.store import Store
from eagle.methods import Architecture, Head, PackedBatch, new_head
from eagle.outputs import RUN, WANDB
from eagle.ranks import Ranks, join_ranks
from eagle.target import LazyTarget, Target
from eagle.training.batches import Loader, epochs
from eagle.training.best import BestHead
from eagle.training.callbacks import Callback
from eagle.training.job import TrainingJob
from eagle.training.loop import Trainer
from eagle.training.losses import LOSSES, Loss, LossFunction
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator
from eagle.training.random_state import own_random_state
from eagle.training.recipe import DEFAULT_EPOCHS
from eagle.training.state import Progress, RunFolder
from eagle.training.tracking import tracking

log = logging.getLogger(__name__)

SPARE_CONVERSATIONS = 8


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
    loss: LossFunction | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Distil a head into `out`/head, starting from `checkpoint` if given. The same call again continues the run.

    `loss(log_q, p)` is a token loss as `Loss` describes it. It takes the place of the method's default losses, or is
    added to those that `train.losses` gives. Each of `callbacks` is called with a `TrainingStep` after every step.
    """
    train = train or TrainConfig()
    losses = dict(LOSSES.entries)
    if loss:
        name = _name_for(loss)
        losses[name] = Loss(loss)
        train = replace(train, losses={name: 1.0} | train.losses)
    given = LazyTarget(target if isinstance(target, Target) else TargetConfig.of(target))
    sections = (given.settings, head or HeadConfig(), data or DataConfig(), train, tracker or TrackerConfig())
    job = TrainingJob(*sections, checkpoint, seed, losses, callbacks)
    return run_job(out, job, given if given.loaded else LazyTarget(job.target))


def run_job(out: str | Path, job: TrainingJob, target: LazyTarget) -> Result:
    """Whatever can be refused is refused before the target is loaded."""
    arch = job.check(target.config)
    folder = RunFolder(out)
    ranks = join_ranks(job.target.tensor_parallel > 1)
    outputs = [RUN, WANDB] if job.tracker.kind == "wandb" else [RUN]  # its store has a claim of its own
    with ranks.claim(folder.path, *outputs):
        progress = folder.open(job.settings(ranks.count), target, job.start.digest if job.start else None)
        if progress.finished and folder.saved_head():
            log.info("Reusing the finished run in %s", folder.path)
            return Result(folder.head, progress, target.loaded)

        if job.store:
            target.check(job.store.manifest, job.store.folder, "give the target that wrote it, or capture again")
        store = job.store or _own_store(job, target, arch, folder, ranks)
        loader = Loader(store, target.load(), arch.taps, job.data.max_rejects)
        with own_random_state(job.seed, loader.target.device):
            _train(job, _first_head(job, arch, loader), loader, folder, progress, ranks)
    return Result(folder.head, progress, target.loaded)


def _name_for(loss: LossFunction) -> str:
    """A run knows its loss by name, so that it is not continued with another."""
    name = getattr(loss, "__name__", type(loss).__name__)
    is_taken = name in LOSSES.entries and LOSSES.entries[name].function is not loss
    return f"own_{name}" if is_taken else name


def _train(job: TrainingJob, head: Head, loader: Loader, folder: RunFolder, progress: Progress, ranks: Ranks) -> None:
    target = loader.target
    recipe = folder.recipe(job.train, head.arch, job.start is not None, job.losses)
    objective = Objective(head, target, recipe, compute_dtype(job.train.precision, target.device), job.losses)
    _announce(objective, loader.store)
    if target.settings.compile is not False and can_compile(target.device):
        split = loader.store.train
        objective.compile_step(loader.load(split, next(epochs(split.lengths, job.train.batch_tokens, job.seed))))

    accelerator = start_accelerator(target.device, job.tracker, folder.path)
    optimiser = Optimiser(accelerator, objective, job.train)
    if latest := folder.latest():
        log.info("Continuing from step %d", progress.step)
        optimiser.load(latest)
    best = BestHead(objective, loader, folder, job.train, ranks, job.start.provenance() if job.start else None)
    settings = job.settings(ranks.count)
    recorded = settings | {"identity": asdict(target.identity), "start": job.start.digest if job.start else None}
    ranks.wait()
    if ranks.main:
        folder.begin(recorded, progress)
    with tracking(accelerator, job.tracker, settings, folder.path):
        Trainer(job, objective, optimiser, loader, best, folder, progress, recorded, ranks).run()


def _own_store(job: TrainingJob, target: LazyTarget, arch: Architecture, folder: RunFolder, ranks: Ranks) -> Store:
    """The run's data. Left to itself, the target writes about as much as the run has time to learn from."""
    train = job.train
    taps = [] if is_online(job.data) else sorted({*arch.taps, target.final_tap})
    conversations = None
    if train.max_steps:
        tokens = train.max_steps * train.batch_tokens * train.accumulation * ranks.replicas
        conversations = math.ceil(tokens / DEFAULT_EPOCHS / job.data.max_new_tokens) + SPARE_CONVERSATIONS
    return capture(target, job.data, taps, folder.store, job.seed, conversations, train.minutes)


def _first_head(job: TrainingJob, arch: Architecture, loader: Loader) -> Head:
    """The head as it is before step 1."""
    split = loader.store.train

    def sample(tokens: int) -> PackedBatch:
        return loader.load(split, next(epochs(split.lengths, tokens, job.seed)))

    if job.start:
        head = job.start.load(loader.target, for_training=True)
    else:
        head = new_head(arch, loader.target, split.token_counts(arch.vocab_size), job.train, sample)
    if job.train.gradient_checkpointing:
        head.checkpoint_gradients()
    return head


def _announce(objective: Objective, store: Store) -> None:
    arch = objective.head.arch
    token_counts = store.train.token_counts(arch.vocab_size)
    log.info(
        "Training a head of the kind %s and width %d (%.1fM trained parameters) in %s on %s supervised tokens, "
        "of which its vocabulary of %s covers %.1f%%",
        arch.kind,
        arch.hidden_size,
        sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad) / 1e6,
        str(objective.dtype).removeprefix("torch."),
        f"{token_counts.sum():,}",
        f"{arch.draft_vocab_size:,}",
        100 * token_counts[objective.head.target_ids().cpu()].sum() / token_counts.sum(),
    )
