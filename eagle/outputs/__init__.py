"""Who owns `out`. Every command that writes claims its folder first, and then touches only its own files."""

from eagle.outputs.claim import claim, keep_earlier, original_folder
from eagle.outputs.kinds import EVALUATION, EXPORT, FAILURE, REPORT, RUN, STORE, WANDB, Kind, checkpoints, files_made_in

__all__ = [
    "EVALUATION",
    "EXPORT",
    "FAILURE",
    "REPORT",
    "RUN",
    "STORE",
    "WANDB",
    "Kind",
    "checkpoints",
    "claim",
    "files_made_in",
    "keep_earlier",
    "original_folder",
]
