"""The flat Llama-style layout in which engines read EAGLE heads, and what each engine reads differently."""

import json
import re
import shlex
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from eagle.errors import UserError
from eagle.methods.autoregressive import config_keys
from eagle.methods.autoregressive.architecture import TransformerArchitecture
from eagle.methods.layout import Config, Layout
from eagle.methods.tensors import EMBEDDING, OUTPUT, Tensors, share_embedding, with_vocabulary_maps
from eagle.target import LazyTarget


class Obstacle(NamedTuple):
    """Something in a head that the readers of `formats` would refuse or, worse, silently get wrong."""

    applies: object
    formats: tuple[str, ...]
    reason: str


class FlatLayout(Layout):
    """Its methods take the architecture of whichever method subclasses it."""

    formats = ("vllm", "sglang", "speculators", "original")
    vllm_method: ClassVar[str]
    original_arguments: ClassVar[str]  # with which the authors' package loads this method

    def module_name(self, disk_name: str) -> str | None:
        name = re.sub(r"^midlayer\.", "layers.0.", disk_name.removeprefix("model."))
        name = re.sub(r"^(layers\.[1-9]\d*)\.hidden_norm\.", r"\1.input_layernorm.", name)  # SGLang's name
        is_unused = re.search(r"rotary_emb\.inv_freq$|^verifier_(norm|lm_head)\.", name)
        return None if is_unused else name

    def drop_unused(self, tensors: Tensors) -> Tensors:
        """An engine that cannot leave a bias out is given zeros."""
        return {name: tensor for name, tensor in tensors.items() if not name.endswith("o_proj.bias") or tensor.any()}

    def read_transformer(
        self, kind: str, flat: Config, tensors: Tensors, target: PreTrainedConfig
    ) -> TransformerArchitecture:
        """What every method reads alike. Biases, and the number of layers, come from the tensors' names."""
        ours = flat.get("drafthead", {})
        width: int = flat["hidden_size"]
        heads: int = flat["num_attention_heads"]
        target_width = flat.get("target_hidden_size", width)
        layer_numbers = [int(name.split(".")[1]) for name in tensors if re.match(r"layers\.\d+\.", name)]
        has_qwen3_layer = config_keys.is_speculators(flat) and flat.get("model_type") == "qwen3"
        return TransformerArchitecture(
            kind=kind,
            hidden_size=width,
            target_hidden_size=target_width,
            vocab_size=flat["vocab_size"],
            draft_vocab_size=flat["vocab_size"],
            taps=(target.num_hidden_layers,),
            own_embedding=width != target_width or EMBEDDING in tensors or ours.get("own_embedding", False),
            own_output=OUTPUT in tensors or ours.get("own_output", False),
            intermediate_size=flat["intermediate_size"],
            heads=heads,
            kv_heads=flat.get("num_key_value_heads", heads),
            head_dim=flat.get("head_dim", width // heads),
            layers=flat["num_hidden_layers"] if ours else 1 + max(layer_numbers, default=0),
            norm_eps=flat.get("rms_norm_eps", 1e-6),
            rotary=config_keys.read_rotary(flat),
            max_positions=flat.get("max_position_embeddings", 2048),
            fc_bias="fc.bias" in tensors or bool(ours and flat.get("bias")),
            qkv_bias=bool(flat.get("qkv_bias")) or any(re.search(r"[qkv]_proj\.bias$", name) for name in tensors),
            qk_norm=has_qwen3_layer or any(re.search(r"\.[qk]_norm\.", name) for name in tensors),
            window=config_keys.read_window(flat),
        )

    def write_config(self, arch: Any, target_dtype: object) -> Config:
        """Each fact stands under every key that some engine reads it from.

        The dtype is that of the target's own files, not of the head's tensors, since SGLang runs the head in it.
        """
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": arch.hidden_size,
            "intermediate_size": arch.intermediate_size,
            "num_hidden_layers": arch.layers,
            "num_attention_heads": arch.heads,
            "num_key_value_heads": arch.kv_heads,
            "head_dim": arch.head_dim,
            "rms_norm_eps": arch.norm_eps,
            "rope_theta": arch.rotary["rope_theta"],
            "rope_parameters": arch.rotary,
            "max_position_embeddings": arch.max_positions,
            "vocab_size": arch.vocab_size,
            "tie_word_embeddings": False,
            "bias": arch.fc_bias,
            "torch_dtype": str(target_dtype or "float32").removeprefix("torch."),
        }
        if arch.rotary["rope_type"] != "default":
            # transformers 5 lets this key replace rope_parameters whole, so it must carry the base too.
            config["rope_scaling"] = arch.rotary
        if arch.qkv_bias:
            config["qkv_bias"] = True
        if arch.window:
            config |= {"sliding_window": arch.window, "layer_types": ["sliding_attention"] * arch.layers}
        if arch.narrow:
            config["target_hidden_size"] = arch.target_hidden_size
        return config

    def export(self, format: str, arch: Any, tensors: Tensors, target: LazyTarget) -> tuple[Any, Config, Tensors]:
        arch, tensors = self.simplify(format, arch, tensors, target)
        reasons = [each.reason for each in self.obstacles(arch, target) if each.applies and format in each.formats]
        if reasons:
            raise UserError(f"format={format} cannot express this head: {'; '.join(reasons)}")
        config = self.write_config(arch, target.config.dtype)
        return arch, *self.convert(format, arch, config, with_vocabulary_maps(tensors, arch), target)

    def simplify(self, format: str, arch: Any, tensors: Tensors, target: LazyTarget) -> tuple[Any, Tensors]:
        """The same head, without tensors that change nothing but would be an obstacle."""
        if arch.fc_bias and not tensors["fc.bias"].any():
            arch = replace(arch, fc_bias=False)
            tensors = {name: tensor for name, tensor in tensors.items() if name != "fc.bias"}
        if format == "sglang" and arch.own_embedding and not arch.narrow:  # SGLang will use the target's
            arch, tensors = share_embedding(arch, tensors, target.load())
        return arch, tensors

    def obstacles(self, arch: Any, target: LazyTarget) -> list[Obstacle]:
        rotary = arch.rotary["rope_type"]
        has_odd_head_dim = arch.heads * arch.head_dim != arch.hidden_size
        return [
            Obstacle(arch.narrow, ("speculators",), "it cannot load a head narrower than its target"),
            Obstacle(arch.own_embedding and not arch.narrow, ("sglang",), "it would replace the head's own embedding"),
            Obstacle(
                arch.qk_norm, ("vllm", "sglang", "original"), "this layout has no query and key norms; speculators' has"
            ),
            Obstacle(arch.window, ("sglang", "original"), "it does not read the head's sliding window"),
            Obstacle(has_odd_head_dim, ("original",), "it takes the head dimension as width / heads"),
            Obstacle(rotary not in ("default", "linear"), ("original",), f"it has no {rotary} rotary scaling"),
        ]

    def convert(
        self, format: str, arch: Any, config: Config, tensors: Tensors, target: LazyTarget
    ) -> tuple[Config, Tensors]:
        """The flat config and the module's tensors -> those of the format."""
        if format == "original":
            if arch.rotary["rope_type"] == "linear":
                config = config | {"rope_scaling": {"type": "linear", "factor": float(arch.rotary["factor"])}}
            return config | {"architectures": ["LlamaForCausalLM"]}, self.on_disk(tensors, arch)
        # vLLM's attention bias includes the output projection's.
        layers = range(arch.layers) if arch.qkv_bias else ()
        biases = {f"layers.{layer}.self_attn.o_proj.bias": zero_bias(tensors) for layer in layers}
        return config | {"attention_bias": arch.qkv_bias}, tensors | biases

    def serving_command(self, format: str, target: str, folder: str) -> str:
        if format == "sglang":
            return (
                f"python -m sglang.launch_server --model-path {shlex.quote(target)} "
                f"--speculative-algorithm {self.vllm_method.upper()} "
                f"--speculative-draft-model-path {shlex.quote(folder)} "
                "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
            )
        if format == "original":  # with the authors' package installed; its import name is also `eagle`
            arguments = f"base_model_path={target!r}, ea_model_path={folder!r}, {self.original_arguments}"
            program = f"from eagle.model.ea_model import EaModel; model = EaModel.from_pretrained({arguments})"
            return shlex.join(["python", "-ic", program])
        config = {"method": self.vllm_method, "model": folder, "num_speculative_tokens": 3}
        return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(config)])


def zero_bias(tensors: Tensors) -> Tensor:
    """A bias of the head's width."""
    return torch.zeros_like(tensors["fc.weight"][:, 0])
