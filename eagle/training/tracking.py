"""Sends a run's metrics to W&B or TensorBoard."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from eagle.config import TrackerConfig
from eagle.errors import UserError
from eagle.files import write_text


@contextmanager
def tracking(accelerator: Accelerator, tracker: TrackerConfig, settings: dict[str, Any], run: Path) -> Iterator[None]:
    """A run that continues also continues its W&B run."""
    id_file = run / "wandb" / "drafthead-run-id"
    wandb = {"dir": str(run), "name": tracker.name}
    if run_id := _wandb_id(id_file):
        wandb |= {"id": run_id, "resume": "allow"}
    # TensorBoard takes only flat settings.
    config = settings if tracker.kind == "wandb" else None
    try:
        accelerator.init_trackers(tracker.project, config, {"wandb": wandb})
    except _setup_errors(tracker.kind) as error:
        cause = " ".join(str(error).split())
        raise UserError(
            f"tracker={tracker.kind} cannot start with tracker.project={tracker.project}: {cause}"
        ) from error
    try:
        if tracker.kind == "wandb" and accelerator.is_main_process:
            write_text(id_file, accelerator.get_tracker("wandb", unwrap=True).id)
        yield
    finally:
        for opened in accelerator.trackers:
            opened.finish()


def _setup_errors(kind: str) -> tuple[type[Exception], ...]:
    """What the tracker's library raises for a bad name, a bad environment variable or a missing login."""
    if kind != "wandb":
        return ()
    import wandb

    return (ValueError, wandb.Error)


def _wandb_id(id_file: Path) -> str | None:
    """A run from before that file was written has its id in the name of W&B's own log."""
    if id_file.exists():
        return id_file.read_text()
    logs = sorted(id_file.parent.glob("*run-*/run-*.wandb"))
    return logs[-1].stem.removeprefix("run-") if logs else None
