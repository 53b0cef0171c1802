"""What other engines read differently from the flat layout, and what they cannot express at all."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from eagle.heads import layouts
from eagle.heads.architecture import Architecture

FORMATS = ("vllm", "sglang", "speculators", "original")
Config = dict[str, Any]
Tensors = dict[str, Tensor]


def obstacles(format: str, arch: Architecture, target_layers: int, scaled_embedding: bool) -> list[str]:
    """Each thing that the format's readers would refuse or, worse, silently get wrong."""
    eagle1, eagle3, rotary = arch.kind == "eagle1", arch.kind == "eagle3", arch.rotary["rope_type"]
    norms = [flag for flag in layouts.NORM_FLAGS if getattr(arch, flag)]
    own_taps = eagle3 and arch.taps != (2, target_layers // 2, target_layers - 3)
    unscaled = eagle1 and scaled_embedding and not arch.own_embedding
    # Each problem, with the formats that have it.
    problems = [
        (eagle1 and arch.narrow, FORMATS, "a narrow EAGLE-1 head needs a projection back up, which no engine has"),
        (unscaled, FORMATS, "engines drop the scale of this target's embedding"),
        (eagle1, ["speculators"], "it reads EAGLE-3 heads only"),
        (arch.narrow, ["speculators"], "it cannot load a head narrower than its target"),
        (eagle3 and not arch.own_output, ["speculators", "original"], "it needs an output layer in the head"),
        (eagle1 and arch.own_output, ["sglang", "original"], "it would replace the head's own output layer"),
        (arch.own_embedding and not arch.narrow, ["sglang"], "it would replace the head's own embedding"),
        (arch.fc_bias, FORMATS if eagle3 else ["vllm"], "it drops the bias of fc"),
        (eagle3 and arch.qkv_bias, ["sglang", "original"], "its EAGLE-3 layer has no attention biases"),
        (arch.qk_norm, ["vllm", "sglang", "original"], "this layout has no query and key norms; speculators' has"),
        (arch.window, ["sglang", "original"], "it does not read the head's sliding window"),
        (arch.norm_before_residual, ["sglang"], "it has no norm_before_residual"),
        (arch.fc_norm and arch.norm_before_fc, ["speculators"], "it allows only one of fc_norm and norm_before_fc"),
        (eagle3 and len(arch.taps) == 1 and not arch.narrow, ["sglang"], "it skips fc for a single tap"),
        (norms, ["original"], f"it has no {' or '.join(norms)}; train with experiment=original_eagle3"),
        (own_taps, ["original"], "its taps are fixed at 2, L // 2 and L - 3"),
        (eagle3 and arch.layers > 1, ["original"], "its EAGLE-3 head has one layer"),
        (arch.heads * arch.head_dim != arch.hidden_size, ["original"], "it takes the head dimension as width / heads"),
        (rotary not in ("default", "linear"), ["original"], f"it has no {rotary} rotary scaling"),
    ]
    return [reason for applies, formats, reason in problems if applies and format in formats]


def for_vllm(arch: Architecture, config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Its attention bias includes the output projection's."""
    layers = range(arch.layers if arch.qkv_bias else 0)
    biases = {f"layers.{layer}.self_attn.o_proj.bias": _zeros(tensors) for layer in layers}
    return config | {"attention_bias": arch.qkv_bias}, tensors | biases


def for_sglang(arch: Architecture, config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    if arch.kind == "eagle3":
        later_norm = re.compile(r"^(layers\.[1-9]\d*)\.input_layernorm")
        return config, _on_disk(arch, {later_norm.sub(r"\1.hidden_norm", name): t for name, t in tensors.items()})
    family = "Qwen2" if arch.qkv_bias else "Llama"
    config = config | {"architectures": [f"{family}ForCausalLMEagle"], "model_type": family.lower()}
    del config["bias"]  # its fc always has one, and its Llama layer reads the key as attention bias
    return config, {"fc.bias": _zeros(tensors)} | tensors


def for_original(arch: Architecture, config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    if arch.rotary["rope_type"] == "linear":
        config = config | {"rope_scaling": {"type": "linear", "factor": float(arch.rotary["factor"])}}
    return config | {"architectures": ["LlamaForCausalLM"]}, _on_disk(arch, tensors)


def for_speculators(
    arch: Architecture, config: Config, tensors: Tensors, target_name: str, target: PreTrainedConfig
) -> tuple[Config, Tensors]:
    layer, tensors = for_vllm(arch, config, tensors)
    outer = {key: layer.pop(key) for key in ("draft_vocab_size", layouts.TAPS, "torch_dtype", *layouts.NORM_FLAGS)}
    for key in ("architectures", "eagle_config", "num_aux_hidden_states", "bias"):
        del layer[key]
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    outer |= {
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
            "verifier": {"name_or_path": target_name, "architectures": target.architectures or []},
        },
    }
    return outer, tensors


def _zeros(tensors: Tensors) -> Tensor:
    return torch.zeros_like(tensors["fc.weight"][:, 0])


def _on_disk(arch: Architecture, tensors: Tensors) -> Tensors:
    return {layouts.disk_name(name, arch): tensor for name, tensor in tensors.items()}
