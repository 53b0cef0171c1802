"""EAGLE-1 on disk, and in other engines."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from eagle.errors import UserError
from eagle.methods.autoregressive import TransformerArchitecture, config_keys
from eagle.methods.autoregressive.layout import FlatLayout, Obstacle, zero_bias
from eagle.methods.head import Head
from eagle.methods.layout import Config
from eagle.methods.tensors import Tensors, share_output
from eagle.target import LazyTarget

KIND = "eagle1"


class Eagle1Layout(FlatLayout):
    title = "EAGLE-1"
    vllm_method = "eagle"
    original_arguments = "use_eagle3=False"

    def recognises(self, config: Config, names: Collection[str]) -> bool:
        """Its checkpoints have no mark of their own, so it takes those that no later method does."""
        return True

    def read_config(
        self, head_type: type[Head], config: Config, tensors: Tensors, target: PreTrainedConfig
    ) -> TransformerArchitecture:
        flat = config_keys.flatten(config)
        for flag, is_set in config_keys.read_norm_flags(flat).items():
            if is_set:
                raise UserError(f"its config sets {flag}, which only EAGLE-3 has")
        return self.read_transformer(KIND, flat, tensors, target)

    def write_config(self, arch: Any, target_dtype: object) -> Config:
        config = super().write_config(arch, target_dtype)
        if arch.narrow:
            config["architectures"] = ["DraftheadNarrowEagle1"]  # no engine has it, so none may think that it does
        return config

    def simplify(self, format: str, arch: Any, tensors: Tensors, target: LazyTarget) -> tuple[Any, Tensors]:
        arch, tensors = super().simplify(format, arch, tensors, target)
        if format == "sglang" and arch.own_output and not arch.narrow:  # SGLang will use the target's
            return share_output(arch, tensors, target.load())
        return arch, tensors

    def obstacles(self, arch: Any, target: LazyTarget) -> list[Obstacle]:
        loses_scale = not arch.own_embedding and _scales_embedding(target)
        return [
            Obstacle(
                arch.narrow, self.formats, "a narrow EAGLE-1 head needs a projection back up, which no engine has"
            ),
            Obstacle(loses_scale, self.formats, "engines drop the scale of this target's embedding"),
            Obstacle(True, ("speculators",), "it reads EAGLE-3 heads only"),
            Obstacle(arch.own_output, ("sglang", "original"), "it would replace the head's own output layer"),
            Obstacle(arch.fc_bias, ("vllm",), "it drops the bias of fc"),
            *super().obstacles(arch, target),
        ]

    def convert(
        self, format: str, arch: Any, config: Config, tensors: Tensors, target: LazyTarget
    ) -> tuple[Config, Tensors]:
        if format != "sglang":
            return super().convert(format, arch, config, tensors, target)
        family = "Qwen2" if arch.qkv_bias else "Llama"
        config = config | {"architectures": [f"{family}ForCausalLMEagle"], "model_type": family.lower()}
        del config["bias"]  # its fc always has one, and its Llama layer reads the key as attention bias
        return config, {"fc.bias": zero_bias(tensors)} | tensors


def _scales_embedding(target: LazyTarget) -> bool:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(target.config, trust_remote_code=target.settings.trust_remote_code)
    return type(model.get_input_embeddings()) is not nn.Embedding
