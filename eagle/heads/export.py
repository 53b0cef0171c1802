"""Writes a head in the layout that another engine reads, or says why that engine cannot run it."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from eagle.config import TargetConfig
from eagle.files import read_json
from eagle.heads import formats, layouts
from eagle.heads.card import model_card, serving_instructions
from eagle.heads.checkpoint import Checkpoint, share_equal, with_membership, write_checkpoint
from eagle.target import load_target, read_config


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
    saved, folder = Checkpoint(checkpoint), Path(out)
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"out={out} is not empty; an export replaces nothing")
    settings = saved.target_settings(TargetConfig.of(target))
    name, target_config = str(settings.name), read_config(settings)
    arch, tensors = saved.read(target_config)
    if arch.fc_bias and not tensors["fc.bias"].any():
        arch = replace(arch, fc_bias=False)
        del tensors["fc.bias"]
    if format == "sglang" and not arch.narrow and (arch.own_embedding or (arch.own_output and arch.kind == "eagle1")):
        arch, tensors = share_equal(arch, tensors, load_target(settings))  # SGLang will use the target's
    layers = target_config.get_text_config().num_hidden_layers
    if reasons := formats.obstacles(format, arch, layers, _scales_embedding(target_config, settings)):
        raise ValueError(f"format={format} cannot express this head: {'; '.join(reasons)}")

    config, tensors = layouts.write_config(arch, target_config.dtype), with_membership(tensors, arch)
    if format == "speculators":
        if not arch.own_embedding:  # without one in the file, it silently runs on uninitialised memory
            tensors["embed_tokens.weight"] = load_target(settings).embedding_table()
        config, tensors = formats.for_speculators(arch, config, tensors, name, target_config)
    else:
        convert = {"vllm": formats.for_vllm, "sglang": formats.for_sglang, "original": formats.for_original}[format]
        config, tensors = convert(arch, config, tensors)
    if saved.record:
        config["drafthead"] = saved.record | {"own_embedding": arch.own_embedding, "own_output": arch.own_output}
    measured = None if metrics is None else read_json(Path(metrics))
    card = model_card(arch, name, saved.record, measured, serving_instructions(format, arch, name, folder))
    write_checkpoint(folder, config, tensors)
    (folder / "README.md").write_text(card, "utf-8")


def _scales_embedding(config: PreTrainedConfig, settings: TargetConfig) -> bool:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    return type(model.get_input_embeddings()) is not nn.Embedding
