"""Writes a head in the layout that another engine reads, or says why that engine cannot run it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from eagle.config import TargetConfig
from eagle.errors import Refusal
from eagle.files import read_json, write_text
from eagle.heads import formats, layouts
from eagle.heads.card import model_card, serving_instructions
from eagle.heads.checkpoint import Checkpoint, share_equal, with_membership, write_checkpoint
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
    if format not in formats.FORMATS:
        raise ValueError(f"format={format} must be one of {', '.join(formats.FORMATS)}")
    saved, folder = Checkpoint(checkpoint), Path(out).expanduser()
    lazy = LazyTarget(saved.target_settings(TargetConfig.of(target)))
    measured = None if metrics is None else _read_metrics(Path(metrics).expanduser(), saved, lazy)
    with claim(folder):
        # The config is written last, so without it the files of an export are those of one that was cut short.
        unfinished = [] if (folder / "config.json").exists() else EXPORT.made(folder)
        if any(path not in unfinished and not path.name.startswith(".") for path in folder.iterdir()):
            raise Refusal(f"out={out} is not empty, and an export replaces nothing; use another out")
        _write(saved, format, folder, lazy, measured)


def _write(saved: Checkpoint, format: str, folder: Path, target: LazyTarget, measured: dict[str, Any] | None) -> None:
    settings, target_config = target.settings, target.config
    name = str(settings.name)
    arch, tensors = saved.read(target_config)
    if arch.fc_bias and not tensors["fc.bias"].any():
        arch = replace(arch, fc_bias=False)
        del tensors["fc.bias"]
    if format == "sglang" and not arch.narrow and (arch.own_embedding or (arch.own_output and arch.kind == "eagle1")):
        arch, tensors = share_equal(arch, tensors, target.load())  # SGLang will use the target's
    layers = target_config.get_text_config().num_hidden_layers
    if reasons := formats.obstacles(format, arch, layers, _scales_embedding(target_config, settings)):
        raise ValueError(f"format={format} cannot express this head: {'; '.join(reasons)}")

    config, tensors = layouts.write_config(arch, target_config.dtype), with_membership(tensors, arch)
    if format == "speculators":
        if not arch.own_embedding:  # without one in the file, it silently runs on uninitialised memory
            tensors["embed_tokens.weight"] = target.load().embedding_table()
        config, tensors = formats.for_speculators(arch, config, tensors, name, target_config)
    else:
        convert = {"vllm": formats.for_vllm, "sglang": formats.for_sglang, "original": formats.for_original}[format]
        config, tensors = convert(arch, config, tensors)
    if saved.record:
        config["drafthead"] = saved.record | {"own_embedding": arch.own_embedding, "own_output": arch.own_output}
    card = model_card(arch, name, saved.record, measured, serving_instructions(format, arch, name, folder))
    write_text(folder / "README.md", card)
    write_checkpoint(folder, config, tensors)


def _read_metrics(path: Path, saved: Checkpoint, target: LazyTarget) -> dict[str, Any]:
    """Only figures that were measured with this head, on this target, may go on its card."""
    metrics = read_json(path)
    if not {"acceptance_length", "decode", "prompts", "head"} <= metrics.keys():
        raise ValueError("metrics= must name a metrics.json that drafthead eval wrote")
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
    given, run = metrics.get("config", {}).get("checkpoint"), metrics.get("training")
    place = original_folder(path.parent) / run if run else Path(given).expanduser() if given else None
    return place is not None and saved.folder.resolve() in (place.resolve(), place.resolve() / "head")


def _scales_embedding(config: PreTrainedConfig, settings: TargetConfig) -> bool:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    return type(model.get_input_embeddings()) is not nn.Embedding
