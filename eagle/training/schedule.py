"""What changes over a run: the learning rate and the unroll."""

from eagle.config import TrainConfig
from eagle.training.state import Progress


def learning_rate_factor(progress: Progress, train: TrainConfig) -> float:
    """A linear rise, and then a linear fall to zero at the run's end."""
    share = progress.share_done(train)
    share_after_step = Progress(step=progress.step + 1).share_done(train)  # so that the first step is not wasted
    rise = max(share, share_after_step, 1e-3) / max(train.warmup, 1e-9)
    fall = max(0, 1 - share) / (1 - train.warmup)
    return min(rise, fall, 1.0)


def unroll_steps(progress: Progress, train: TrainConfig, unroll: int) -> int:
    """From `train.unroll_start` up to `unroll`, each length gets an equal share of the run."""
    start = train.unroll_start or unroll
    return min(unroll, start + int(progress.share_done(train) * (unroll - start + 1)))
