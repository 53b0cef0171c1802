"""The training settings whose defaults depend on the head's method and width."""

from collections.abc import Mapping
from dataclasses import dataclass

from eagle.config import TrainConfig
from eagle.errors import UserError
from eagle.methods import Architecture, method_of
from eagle.training.losses import LOSSES, Loss

DEFAULT_EPOCHS = 4
STEP_DECAY = 0.8
HIGHEST_RATE = 3e-3  # before the method's own scale
WARM_RATE = 0.1  # of a new head's learning rate, for a head that starts from a checkpoint


@dataclass(frozen=True)
class Recipe:
    unroll: int
    losses: dict[str, float]
    noise: float
    learning_rate: float
    train_output: bool
    step_weights: list[float]


def resolve_recipe(
    train: TrainConfig, arch: Architecture, warm: bool = False, known_losses: Mapping[str, Loss] = LOSSES.entries
) -> Recipe:
    """Fill in the method's defaults, and refuse what its head cannot be trained with."""
    head_type = method_of(arch.kind).head_type
    default = head_type.recipe

    losses = {name: weight for name, weight in (train.losses or default.losses).items() if weight}
    if not losses or losses.keys() - known_losses.keys() or min(losses.values()) < 0:
        raise UserError(
            f"train.losses={train.losses} must give weights above 0 to some of {', '.join(known_losses)}; "
            "a loss from a plug-in needs plugins=[MODULE]"
        )
    loss_inputs = {known_losses[name].on for name in losses}
    if "features" in loss_inputs and head_type.output_size(arch) != arch.target_hidden_size:
        raise UserError("train.losses: this narrow head has no output of the target's width to regress")

    output_starts_unfit = arch.own_output and (arch.narrow or train.random_output)
    train_output = output_starts_unfit if train.train_output is None else train.train_output
    if train.random_output and not train_output:
        raise UserError("train.random_output=true needs a head with an output layer of its own, which is trained")
    if train_output and not (arch.own_output and "tokens" in loss_inputs):
        raise UserError("train.train_output=true needs a token loss, and a head with an output layer of its own")

    unroll = train.unroll or min(default.unroll, arch.max_depth or default.unroll)
    step_weights = train.step_weights or [round(STEP_DECAY**step, 9) for step in range(unroll)]
    if (train.unroll_start or 0) > len(step_weights):
        raise UserError(f"train.unroll_start={train.unroll_start} must be at most the unroll, {len(step_weights)}")
    if arch.max_depth and len(step_weights) > arch.max_depth:
        raise UserError(
            f"train.unroll={len(step_weights)} must be at most {arch.max_depth}, as far as this head drafts"
        )

    rate_scale = default.learning_rate_scale * (WARM_RATE if warm else 1)
    return Recipe(
        unroll=len(step_weights),
        losses=losses,
        noise=default.noise if train.noise is None else train.noise,
        learning_rate=train.learning_rate or rate_scale * min(HIGHEST_RATE, 1 / arch.hidden_size),
        train_output=train_output,
        step_weights=step_weights,
    )
