"""Training as one call: check the job, get the data, distil a head."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from eagle.config import DataConfig, HeadConfig, TargetConfig, TrackerConfig, TrainConfig
from eagle.data.capture import capture, data_settings
from eagle.data.mixing import check_sources, sources
from eagle.data.store import Store, check_target, is_store
from eagle.files import atomic
from eagle.heads import Architecture, Checkpoint, derive_architecture, new_head
from eagle.heads.eagle3 import Eagle3
from eagle.heads.layers import Layer
from eagle.ranks import Ranks
from eagle.target import Target, load_target, read_config
from eagle.target.loading import canonical_name
from eagle.training.batches import Loader, epochs
from eagle.training.loop import Trainer
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator, uses_deepspeed
from eagle.training.priming import PRIMING_TOKENS, prime_attention
from eagle.training.recipe import DEFAULT_EPOCHS, resolve_recipe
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
    head, data, train = head or HeadConfig(), data or DataConfig(), train or TrainConfig()
    tracker, folder = tracker or TrackerConfig(), RunFolder(out)
    loaded = target if isinstance(target, Target) else None
    source = replace(target.settings, name=target.name) if isinstance(target, Target) else TargetConfig.of(target)

    # Everything that can be refused is refused before the target's weights are read.
    store = Store(str(data.path)) if is_store(data.path) else None
    start = Checkpoint(checkpoint) if checkpoint else None
    source = store.target_settings(source) if store else source
    source = start.target_settings(source) if start else source
    config = loaded.config if loaded else read_config(source)
    if start and head not in (HeadConfig(), HeadConfig(kind=start.read(config)[0].kind)):
        raise ValueError("a head that starts from a checkpoint keeps its architecture; leave the head settings out")
    arch = start.read(config)[0] if start else derive_architecture(head, config)
    resolve_recipe(train, arch)
    if train.optimiser == "muon" and uses_deepspeed():
        raise ValueError("train.optimiser=muon needs whole matrices, which DeepSpeed splits; use adamw, or DDP")
    if tracker.kind != "none" and not find_spec(tracker.kind):
        raise ValueError(f"tracker={tracker.kind} needs the {tracker.kind} package")
    if store:
        store.check_taps(arch.taps)
    else:
        check_sources(data)
    ranks = Ranks(source.tensor_parallel > 1)
    settings: dict[str, Any] = {
        "target": {"name": canonical_name(source), "dtype": source.dtype, "template_args": source.template_args},
        "head": asdict(head),
        "data": {"store": store.manifest["settings"], "shards": len(store.train.paths)}
        if store
        else data_settings(data),
        "train": asdict(train),
        "checkpoint": checkpoint and str(checkpoint),
        "seed": seed,
        "processes": ranks.count,
    }
    settings["data"] = {"store": None} | settings["data"]
    progress = folder.open(settings)
    if progress.finished and (folder.head / "config.json").exists():
        log.info("Reusing the finished run in %s", folder.path)
        return Result(folder.head, progress, loaded)

    loaded = loaded or load_target(source)
    store = store or _own_store(loaded, arch, data, train, folder, seed, ranks)
    check_target(store.manifest, loaded, store.folder)
    torch.manual_seed(seed)
    module = start.load(loaded) if start else new_head(arch, loaded, store.train.token_counts(arch.vocab_size))
    loader = Loader(store, loaded, arch.taps, data.max_rejects)
    if isinstance(module, Eagle3) and train.prime and not (start or folder.latest()):
        prime_attention(module, loader.load(store.train, next(epochs(store.train.lengths, PRIMING_TOKENS, seed))))
    module.trained_length = max(module.trained_length or 0, int(store.train.lengths.max()))
    for layer in module.modules():
        if isinstance(layer, Layer):
            layer.checkpointing = train.gradient_checkpointing
    objective = Objective(
        module, loaded, resolve_recipe(train, module.arch), compute_dtype(train.precision, loaded.device)
    )
    _announce(objective, store, ranks)

    accelerator = start_accelerator(loaded.device, tracker, folder.path)
    optimiser = Optimiser(accelerator, objective, train)
    if latest := folder.latest():
        log.info("Continuing from step %d", progress.step)
        accelerator.load_state(str(latest))
    ranks.wait()
    if ranks.main:
        folder.begin(settings)
        _cut_log(folder.log, progress.step)
    wandb = {"dir": str(folder.path), "name": tracker.name}
    accelerator.init_trackers(tracker.project, settings if tracker.kind == "wandb" else None, {"wandb": wandb})
    try:
        Trainer(objective, optimiser, loader, folder, train, progress, settings, ranks).run()
    finally:
        for opened in accelerator.trackers:
            opened.finish()
    return Result(folder.head, progress, loaded)


def _own_store(
    target: Target, arch: Architecture, data: DataConfig, train: TrainConfig, folder: RunFolder, seed: int, ranks: Ranks
) -> Store:
    """The run's data. Left to itself, the target writes about as much as the run has time to learn from."""
    online = bool(sources(data)) if data.online is None else data.online
    taps = [] if online else sorted({*arch.taps, target.final})
    conversations = None
    if train.max_steps:
        tokens = train.max_steps * train.batch_tokens * train.accumulation * ranks.replicas
        conversations = math.ceil(tokens / DEFAULT_EPOCHS / data.max_new_tokens) + 8
    return capture(target, data, taps, folder.store, seed, conversations, train.minutes)


def _announce(objective: Objective, store: Store, ranks: Ranks) -> None:
    arch, counts = objective.head.arch, store.train.token_counts(objective.head.arch.vocab_size)
    if ranks.main:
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


def _cut_log(path: Path, steps: int) -> None:
    """A killed run has logged steps past its last checkpoint, which are about to be taken again."""
    if path.exists():
        with atomic(path) as scratch, path.open() as old, scratch.open("w") as new:
            new.writelines(islice(old, steps))
