"""Writes a head in the layout that another engine reads, or says why that engine cannot run it."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from eagle.config import TargetConfig
from eagle.files import read_json
from eagle.heads import layouts
from eagle.heads.architecture import Architecture
from eagle.heads.card import model_card
from eagle.heads.checkpoint import Checkpoint, share_equal, with_membership, write_checkpoint
from eagle.target import load_target, read_config

FORMATS = ("vllm", "sglang", "speculators", "original")
Tensors = dict[str, Tensor]


def export(
    checkpoint: str | Path,
    format: str,
    out: str | Path,
    target: str | TargetConfig | None = None,
    metrics: str | Path | None = None,
) -> None:
    """`metrics` is an evaluation's metrics.json, whose figures go on the model card."""
    if format not in FORMATS:
        raise ValueError(f"format={format} must be one of {', '.join(FORMATS)}")
    saved, folder = Checkpoint(checkpoint), Path(out)
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"out={out} is not empty; an export replaces nothing")
    settings = saved.target_settings(TargetConfig.of(target))
    config = read_config(settings)
    arch, tensors = saved.read(config)
    if format == "sglang" and not arch.narrow and (arch.own_embedding or (arch.own_output and arch.kind == "eagle1")):
        arch, tensors = share_equal(arch, tensors, load_target(settings))  # SGLang will use the target's
    if reasons := list(_obstacles(format, arch, tensors, config, settings.trust_remote_code)):
        raise ValueError(f"format={format} cannot express this head: {'; '.join(reasons)}")

    dtype = str(tensors["fc.weight"].dtype).removeprefix("torch.")
    flat = layouts.write_config(arch, dtype)
    writer = {"vllm": _vllm, "sglang": _sglang, "original": _original}.get(format)
    tensors = with_membership(tensors, arch)
    flat, tensors = (
        writer(arch, flat, tensors) if writer else _speculators(arch, flat, tensors, str(settings.name), config)
    )
    if saved.record:
        flat["drafthead"] = saved.record
    measured = None if metrics is None else read_json(Path(metrics))
    card = model_card(
        arch, str(settings.name), saved.record, measured, _serving(format, arch, str(settings.name), folder)
    )
    write_checkpoint(folder, flat, tensors)
    (folder / "README.md").write_text(card, "utf-8")


def _obstacles(
    format: str, arch: Architecture, tensors: Tensors, config: PreTrainedConfig, remote_code: bool
) -> Iterator[str]:
    """Each thing that the format's readers would refuse or, worse, silently get wrong."""
    eagle1, layers = arch.kind == "eagle1", config.get_text_config().num_hidden_layers
    norms = [flag for flag in layouts.NORM_FLAGS if getattr(arch, flag)]
    fc_bias = arch.fc_bias and bool(tensors["fc.bias"].any())
    with torch.device("meta"):
        scaled = (
            type(AutoModelForCausalLM.from_config(config, trust_remote_code=remote_code).get_input_embeddings())
            is not nn.Embedding
        )
    # Each problem, with the formats that have it.
    problems = [
        (eagle1 and arch.narrow, FORMATS, "a narrow EAGLE-1 head needs a projection back up, which no engine has"),
        (eagle1 and scaled and not arch.own_embedding, FORMATS, "engines drop the scale of this target's embedding"),
        (eagle1, ["speculators"], "it reads EAGLE-3 heads only"),
        (arch.narrow, ["speculators"], "it cannot load a head narrower than its target"),
        (not arch.own_output and not eagle1, ["speculators", "original"], "it needs an output layer in the head"),
        (arch.own_output and eagle1, ["sglang", "original"], "it would replace the head's own output layer"),
        (arch.own_embedding and not arch.narrow, ["sglang"], "it would replace the head's own embedding"),
        (fc_bias, ["vllm", "speculators"] + ["original"] * (not eagle1), "it drops the bias of fc"),
        (arch.qkv_bias and not eagle1, ["sglang", "original"], "its EAGLE-3 layer has no attention biases"),
        (arch.qk_norm, ["vllm", "sglang", "original"], "this layout has no query and key norms; speculators' has"),
        (arch.window, ["sglang", "original"], "it does not read the head's sliding window"),
        (arch.norm_before_residual, ["sglang"], "it has no norm_before_residual"),
        (arch.fc_norm and arch.norm_before_fc, ["speculators"], "it allows only one of fc_norm and norm_before_fc"),
        (not eagle1 and len(arch.taps) == 1 and not arch.narrow, ["sglang"], "it skips fc for a single tap"),
        (norms, ["original"], f"it has no {' or '.join(norms)}; train with experiment=original_eagle3"),
        (
            not eagle1 and arch.taps != (2, layers // 2, layers - 3),
            ["original"],
            "its taps are fixed at 2, L // 2, L - 3",
        ),
        (not eagle1 and arch.layers > 1, ["original"], "its EAGLE-3 head has one layer"),
        (arch.heads * arch.head_dim != arch.hidden_size, ["original"], "it takes the head dimension as width / heads"),
        (
            arch.rotary["rope_type"] not in ("default", "linear"),
            ["original"],
            f"it has no {arch.rotary['rope_type']} rotary",
        ),
    ]
    return (reason for applies, formats, reason in problems if applies and format in formats)


def _vllm(arch: Architecture, flat: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """`bias` means attention bias to vLLM, and that includes the output projection's."""
    tensors = {name: tensor for name, tensor in tensors.items() if name != "fc.bias"}
    if arch.qkv_bias:
        zeros = torch.zeros(arch.hidden_size, dtype=tensors["fc.weight"].dtype)
        tensors |= {f"layers.{layer}.self_attn.o_proj.bias": zeros for layer in range(arch.layers)}
    return flat | {"bias": False, "attention_bias": arch.qkv_bias}, tensors


def _sglang(arch: Architecture, flat: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    if arch.kind == "eagle3":
        later_norm = r"^(layers\.[1-9]\d*)\.input_layernorm"
        return flat, {layouts.disk_name(re.sub(later_norm, r"\1.hidden_norm", n), arch): t for n, t in tensors.items()}
    family, model_type = ("Qwen2", "qwen2") if arch.qkv_bias else ("Llama", "llama")
    del flat["bias"]  # its fc always has one, and its Llama layer reads the key as attention bias
    zeros = torch.zeros(arch.hidden_size, dtype=tensors["fc.weight"].dtype)
    return flat | {"architectures": [f"{family}ForCausalLMEagle"], "model_type": model_type}, {
        "fc.bias": zeros
    } | tensors


def _original(arch: Architecture, flat: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    if arch.rotary["rope_type"] == "linear":
        flat["rope_scaling"] = {"type": "linear", "factor": float(arch.rotary["factor"])}
    return flat | {"architectures": ["LlamaForCausalLM"]}, {layouts.disk_name(n, arch): t for n, t in tensors.items()}


def _speculators(
    arch: Architecture, flat: dict[str, Any], tensors: Tensors, target: str, config: PreTrainedConfig
) -> tuple[dict[str, Any], Tensors]:
    flat, tensors = _vllm(arch, flat, tensors)
    outer = {key: flat.pop(key) for key in ("draft_vocab_size", layouts.TAPS, "torch_dtype", *layouts.NORM_FLAGS)}
    layer = {
        k: v for k, v in flat.items() if k not in ("architectures", "eagle_config", "num_aux_hidden_states", "bias")
    }
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return outer | {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "target_hidden_size": None,
        "tie_word_embeddings": False,
        "transformer_layer_config": layer | {"model_type": "qwen3" if arch.qk_norm else "llama"},
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target, "architectures": config.architectures or []},
        },
    }, tensors


def _serving(format: str, arch: Architecture, target: str, folder: Path) -> str:
    head, eagle3 = folder.resolve().name, arch.kind == "eagle3"
    if format == "sglang":
        return shlex.join(
            [
                *("python", "-m", "sglang.launch_server", "--model-path", target),
                *("--speculative-algorithm", "EAGLE3" if eagle3 else "EAGLE", "--speculative-draft-model-path", head),
                *(
                    "--speculative-num-steps",
                    "3",
                    "--speculative-eagle-topk",
                    "1",
                    "--speculative-num-draft-tokens",
                    "4",
                ),
            ]
        )
    if format == "original":
        flags = [] if eagle3 else ["--no-eagle3"]
        return shlex.join(
            ["python", "-m", "eagle.application.webui", "--base-model-path", target, "--ea-model-path", head, *flags]
        )
    config = {"method": "eagle3" if eagle3 else "eagle", "model": head, "num_speculative_tokens": 3}
    return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(config)])
