"""The training settings that depend on the kind and width of the head."""

from dataclasses import dataclass

from eagle.config import TrainConfig
from eagle.heads import Architecture
from eagle.training.losses import FEATURE_LOSSES, TOKEN_LOSSES

DEFAULT_EPOCHS = 4
STEP_DECAY = 0.8
WARM_RATE = 0.1  # of a new head's learning rate, for a head that starts from a checkpoint


@dataclass(frozen=True)
class Recipe:
    unroll: int
    losses: dict[str, float]
    noise: float
    learning_rate: float
    train_output: bool
    step_weights: list[float]


def resolve_recipe(train: TrainConfig, arch: Architecture, warm: bool = False) -> Recipe:
    if arch.kind == "eagle1":
        unroll, losses, noise, rate = 1, {"regression": 1.0, "soft_ce": 0.1}, 0.2, 1.0
    else:
        unroll, losses, noise, rate = 2, {"soft_ce": 1.0}, 0.0, 0.5
    if warm:
        rate *= WARM_RATE
    losses = {name: weight for name, weight in (train.losses or losses).items() if weight}
    known = [*TOKEN_LOSSES, *FEATURE_LOSSES]
    if not losses or losses.keys() - known or min(losses.values()) < 0:
        raise ValueError(f"train.losses={train.losses} must give weights above 0 to some of {', '.join(known)}")
    if arch.kind == "eagle3" and arch.narrow and losses.keys() & FEATURE_LOSSES:
        raise ValueError("train.losses: a narrow EAGLE-3 head has no output of the target's width to regress")
    unfit = arch.own_output and (arch.narrow or train.random_output)
    train_output = unfit if train.train_output is None else train.train_output
    if train.random_output and not train_output:
        raise ValueError("train.random_output=true needs a head with an output layer of its own, which is trained")
    if train_output and not (arch.own_output and losses.keys() & TOKEN_LOSSES):
        raise ValueError("train.train_output=true needs a token loss, and a head with an output layer of its own")
    step_weights = train.step_weights or [round(STEP_DECAY**step, 9) for step in range(train.unroll or unroll)]
    if (train.unroll_start or 0) > len(step_weights):
        raise ValueError(f"train.unroll_start={train.unroll_start} must be at most the unroll, {len(step_weights)}")
    return Recipe(
        unroll=len(step_weights),
        losses=losses,
        noise=noise if train.noise is None else train.noise,
        learning_rate=train.learning_rate or rate * min(3e-3, 1 / arch.hidden_size),
        train_output=train_output,
        step_weights=step_weights,
    )
