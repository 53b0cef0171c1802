"""Writes a head in the layout that another engine reads, or says why that engine cannot run it."""

from pathlib import Path
from typing import Any

from eagle.checkpoints.card import model_card
from eagle.checkpoints.loading import Checkpoint
from eagle.checkpoints.saving import write_checkpoint
from eagle.config import TargetConfig
from eagle.errors import Refusal, UserError
from eagle.files import read_json, write_text
from eagle.outputs import EXPORT, claim, original_folder
from eagle.target import LazyTarget
from eagle.target.identity import same_weights


def export(
    checkpoint: str | Path,
    format: str,
    out: str | Path,
    target: str | TargetConfig | None = None,
    metrics: str | Path | None = None,
) -> None:
    """`metrics` is an evaluation's metrics.json, whose figures go on the model card."""
    saved = Checkpoint(checkpoint)
    folder = Path(out).expanduser()
    formats = saved.method.layout.formats
    if not formats:
        raise UserError(f"no other engine runs a head of the kind {saved.record['kind']!r}, so it has no export")
    if format not in formats:
        raise UserError(f"format={format} must be one of {', '.join(formats)}")
    lazy = LazyTarget(saved.target_settings(TargetConfig.of(target)))
    measured = None if metrics is None else _read_metrics(Path(metrics).expanduser(), saved, lazy)
    with claim(folder):
        # The config is written last, so without it the files of an export are those of one that was cut short.
        unfinished = [] if (folder / "config.json").exists() else EXPORT.made(folder)
        if any(path not in unfinished and not path.name.startswith(".") for path in folder.iterdir()):
            raise Refusal(f"out={out} is not empty, and an export replaces nothing; use another out")
        _write(saved, format, folder, lazy, measured)


def _write(saved: Checkpoint, format: str, folder: Path, target: LazyTarget, measured: dict[str, Any] | None) -> None:
    layout = saved.method.layout
    arch, config, tensors = layout.export(format, *saved.read(target.config), target)
    if saved.record:
        config["drafthead"] = saved.record | {"own_embedding": arch.own_embedding, "own_output": arch.own_output}
    target_name = str(target.settings.name)
    command = layout.serving_command(format, target_name, folder.resolve().name)
    card = model_card(layout.title, arch, target_name, saved.record, measured, command)
    write_text(folder / "README.md", card)
    write_checkpoint(folder, config, tensors)


def _read_metrics(path: Path, saved: Checkpoint, target: LazyTarget) -> dict[str, Any]:
    """Only figures that were measured with this head, on this target, may go on its card."""
    metrics = read_json(path)
    if not {"acceptance_length", "decode", "prompts", "head"} <= metrics.keys():
        raise UserError("metrics= must name a metrics.json that drafthead eval wrote")
    way_out = f"run drafthead eval checkpoint={saved.name}, or leave metrics out"
    if not _measured_with(metrics, path, saved):
        raise Refusal(f"metrics={path} was not measured with this head, or does not record which; {way_out}")
    target.check(metrics, path, way_out)
    return metrics


def _measured_with(metrics: dict[str, Any], path: Path, saved: Checkpoint) -> bool:
    if not metrics["head"]:
        return False
    if "weights" in metrics["head"]:
        return same_weights(metrics["head"]["weights"], saved.digest)
    # Older evaluations record only where the head was.
    if run := metrics.get("training"):
        place = original_folder(path.parent) / run
    elif given := metrics.get("config", {}).get("checkpoint"):
        place = Path(given).expanduser()
    else:
        return False
    return saved.folder.resolve() in (place.resolve(), place.resolve() / "head")
