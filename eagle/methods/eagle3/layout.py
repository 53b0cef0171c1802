"""EAGLE-3 on disk, and in other engines."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from eagle.errors import UserError
from eagle.methods.architecture import check_taps, default_taps
from eagle.methods.autoregressive import config_keys
from eagle.methods.autoregressive.config_keys import NORM_FLAGS, TAPS_KEY
from eagle.methods.autoregressive.layout import FlatLayout, Obstacle
from eagle.methods.eagle3.architecture import Eagle3Architecture
from eagle.methods.head import Head
from eagle.methods.layout import Config
from eagle.methods.tensors import EMBEDDING, Tensors
from eagle.target import LazyTarget

KIND = "eagle3"


class Eagle3Layout(FlatLayout):
    title = "EAGLE-3"
    vllm_method = "eagle3"
    original_arguments = "use_eagle3=True"

    def recognises(self, config: Config, names: Collection[str]) -> bool:
        architectures = config.get("architectures") or (config.get("transformer_layer_config") or {}).get(
            "architectures"
        )
        if config_keys.is_speculators(config) or KIND in str(architectures).lower():
            return True
        return any(self.module_name(name) in ("layers.0.hidden_norm.weight", "d2t") for name in names)

    def disk_name(self, name: str, arch: Any) -> str:
        return name.replace("layers.0.", "midlayer.") if arch.layers == 1 else name

    def read_config(
        self, head_type: type[Head], config: Config, tensors: Tensors, target: PreTrainedConfig
    ) -> Eagle3Architecture:
        flat = config_keys.flatten(config)
        transformer = self.read_transformer(KIND, flat, tensors, target)
        # Without a record of ours, a draft vocabulary is the sign that an output layer must be there.
        needs_output = "drafthead" not in flat and "draft_vocab_size" in flat
        transformer = replace(
            transformer,
            taps=_read_taps(flat, target.num_hidden_layers),
            draft_vocab_size=flat.get("draft_vocab_size", transformer.vocab_size),
            own_output=transformer.own_output or needs_output,
        )
        flags: dict[str, Any] = config_keys.read_norm_flags(flat)
        return Eagle3Architecture(**vars(transformer), **flags)

    def write_config(self, arch: Any, target_dtype: object) -> Config:
        return super().write_config(arch, target_dtype) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            **{flag: getattr(arch, flag) for flag in NORM_FLAGS},
            "draft_vocab_size": arch.draft_vocab_size if arch.own_output else None,
            "num_aux_hidden_states": len(arch.taps),
            TAPS_KEY: list(arch.taps),  # vLLM and speculators count a layer's input
            "eagle_config": {TAPS_KEY: [tap - 1 for tap in arch.taps]},  # SGLang and SpecForge count its output
        }

    def obstacles(self, arch: Any, target: LazyTarget) -> list[Obstacle]:
        layers = target.final_tap
        norms = [flag for flag in NORM_FLAGS if getattr(arch, flag)]
        has_both_norms = arch.fc_norm and arch.norm_before_fc
        return [
            Obstacle(not arch.own_output, ("speculators", "original"), "it needs an output layer in the head"),
            Obstacle(arch.fc_bias, self.formats, "it drops the bias of fc"),
            Obstacle(arch.qkv_bias, ("sglang", "original"), "its EAGLE-3 layer has no attention biases"),
            Obstacle(arch.norm_before_residual, ("sglang",), "it has no norm_before_residual"),
            Obstacle(has_both_norms, ("speculators",), "it allows only one of fc_norm and norm_before_fc"),
            Obstacle(len(arch.taps) == 1 and not arch.narrow, ("sglang",), "it skips fc for a single tap"),
            Obstacle(norms, ("original",), f"it has no {' or '.join(norms)}; train with experiment=original_eagle3"),
            Obstacle(
                arch.taps != (2, layers // 2, layers - 3), ("original",), "its taps are fixed at 2, L // 2 and L - 3"
            ),
            Obstacle(arch.layers > 1, ("original",), "its EAGLE-3 head has one layer"),
            *super().obstacles(arch, target),
        ]

    def convert(
        self, format: str, arch: Any, config: Config, tensors: Tensors, target: LazyTarget
    ) -> tuple[Config, Tensors]:
        if format == "sglang":
            later_norm = re.compile(r"^(layers\.[1-9]\d*)\.input_layernorm")
            renamed = {later_norm.sub(r"\1.hidden_norm", name): tensor for name, tensor in tensors.items()}
            return config, self.on_disk(renamed, arch)
        if format != "speculators":
            return super().convert(format, arch, config, tensors, target)
        config, tensors = super().convert("vllm", arch, config, tensors, target)
        if not arch.own_embedding:  # without one in the file, speculators silently runs on uninitialised memory
            tensors = tensors | {EMBEDDING: target.load().embedding_table()}
        return _nested_config(arch, config, target), tensors


def _read_taps(flat: Config, layers: int) -> tuple[int, ...]:
    as_inputs = sorted(flat.get(TAPS_KEY) or [])
    from_outputs = sorted(tap + 1 for tap in flat.get("eagle_config", {}).get(TAPS_KEY) or [])
    if as_inputs and from_outputs and as_inputs != from_outputs:
        raise UserError(f"its {TAPS_KEY} name layers {as_inputs} at the top level but {from_outputs} in eagle_config")
    taps = tuple(as_inputs or from_outputs) or default_taps(layers)
    check_taps(taps, layers)
    return taps


def _nested_config(arch: Eagle3Architecture, flat: Config, target: LazyTarget) -> Config:
    """speculators' config, which holds the layer's own config inside it."""
    outer_keys = ("draft_vocab_size", TAPS_KEY, "torch_dtype", *NORM_FLAGS)
    dropped_keys = ("architectures", "eagle_config", "num_aux_hidden_states", "bias")
    layer = {key: value for key, value in flat.items() if key not in (*outer_keys, *dropped_keys)}
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return {key: flat[key] for key in outer_keys} | {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": KIND,
        "speculators_version": "0.9.0",
        "target_hidden_size": None,
        "tie_word_embeddings": False,
        "transformer_layer_config": layer | {"model_type": "qwen3" if arch.qk_norm else "llama"},
        "speculators_config": {
            "algorithm": KIND,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target.settings.name, "architectures": target.config.architectures or []},
        },
    }
