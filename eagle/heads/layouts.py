"""Config keys and tensor names on disk, in every layout, to and from `Architecture` and the module's names.

The flat layout is the original authors', SpecForge's and ours. speculators nests the layer's config.
"""

import re
from collections.abc import Collection
from typing import Any

from eagle.heads.architecture import ROTARY_TYPES, Architecture, check_taps, default_taps

TAPS = "eagle_aux_hidden_state_layer_ids"
NORM_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")

# Flags that would change the mathematics, each with the one value that is implemented.
_FIXED = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "logit_scale": 1,
    "speculators_model_type": "eagle3",
}
_READ = f"""
    hidden_size target_hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim
    num_hidden_layers rms_norm_eps rope_theta rope_scaling rope_parameters max_position_embeddings vocab_size
    draft_vocab_size num_aux_hidden_states bias qkv_bias attention_bias sliding_window use_sliding_window
    layer_types use_aux_norm {TAPS} {" ".join(NORM_FLAGS)}
""".split()
# What transformers and the trainers write beside them, with no effect on a head that is only run.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*dropout|.*_version|.*_penalty|(min|max)_length|.*no_repeat_ngram_size|top_[kp]|typical_p"
    r"|temperature|do_sample|num_(beams|beam_groups|return_sequences)|output_(attentions|hidden_states|scores)"
    r"|is_(decoder|llama_config)|tie_word_embeddings|initializer_range|pretraining_tp|use_cache|use_bfloat16"
    r"|max_window_layers|return_dict.*|add_cross_attention|embed_requires_grad|has_no_defaults_at_init"
    r"|target_layer_count|max_sequence_length"
)
_SOUNDS_MATHEMATICAL = re.compile(
    "norm|rope|rotary|(^|_)act|attn|attention|layer|residual|scal|quant|embed|bias|expert"
)


def module_name(name: str) -> str | None:
    """A tensor's name on disk -> its name in the module; None for one that holds nothing of the head's."""
    name = re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))
    name = re.sub(r"^(layers\.[1-9]\d*)\.hidden_norm\.", r"\1.input_layernorm.", name)  # SGLang's name
    return None if re.search(r"rotary_emb\.inv_freq$|^verifier_(norm|lm_head)\.", name) else name


def read_architecture(config: dict[str, Any], names: Collection[str], target: Any) -> Architecture:
    """From a head's config and tensor names. Biases, and the number of layers, are read from the names."""
    nested = config.get("eagle_config") or {}
    flat = (config.get("transformer_layer_config") or {}) | {k: v for k, v in nested.items() if k != TAPS} | config
    flat = {key: value for key, value in flat.items() if value is not None}
    _check_flags(flat)
    for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"):
        if not isinstance(flat.get(key), int):
            raise ValueError(f"its config has no {key}")
    ours, speculators = flat.get("drafthead", {}), "speculators_model_type" in flat
    named = speculators or "eagle3" in str(flat.get("architectures")).lower()
    eagle3 = named or "layers.0.hidden_norm.weight" in names or "d2t" in names
    width, heads = flat["hidden_size"], flat["num_attention_heads"]
    full = flat.get("target_hidden_size", width)
    for key, found, needed in (
        ("width", full, target.hidden_size),
        ("vocabulary", flat["vocab_size"], target.vocab_size),
    ):
        if found != needed:
            raise ValueError(f"it was made for a target with a {key} of {found}, and this target's is {needed}")
    layers = 1 + max((int(name.split(".")[1]) for name in names if re.match(r"layers\.\d+\.", name)), default=0)
    flags = {flag: bool(flat.get(flag)) for flag in NORM_FLAGS}
    flags["fc_norm"] |= bool(flat.get("use_aux_norm"))
    flags["norm_before_residual"] = bool(flat.get("norm_before_residual", speculators))
    if not eagle3 and any(flags.values()):
        raise ValueError(f"its config sets {max(flags, key=flags.__getitem__)}, which only EAGLE-3 has")
    qwen3_layer = speculators and flat.get("model_type") == "qwen3"
    return Architecture(
        kind="eagle3" if eagle3 else "eagle1",
        hidden_size=width,
        target_hidden_size=full,
        intermediate_size=flat["intermediate_size"],
        heads=heads,
        kv_heads=flat.get("num_key_value_heads", heads),
        head_dim=flat.get("head_dim", width // heads),
        layers=flat["num_hidden_layers"] if ours else layers,
        norm_eps=flat.get("rms_norm_eps", 1e-6),
        rotary=_rotary(flat),
        max_positions=flat.get("max_position_embeddings", 2048),
        vocab_size=flat["vocab_size"],
        draft_vocab_size=flat.get("draft_vocab_size", flat["vocab_size"]) if eagle3 else flat["vocab_size"],
        taps=_taps(flat, nested, target.num_hidden_layers) if eagle3 else (target.num_hidden_layers,),
        own_embedding=width != full or "embed_tokens.weight" in names or ours.get("own_embedding", False),
        own_output="lm_head.weight" in names or ours.get("own_output", eagle3 and "draft_vocab_size" in flat),
        fc_bias="fc.bias" in names or bool(ours and flat.get("bias")),
        qkv_bias=bool(flat.get("qkv_bias")) or any(re.search(r"[qkv]_proj\.bias$", name) for name in names),
        qk_norm=qwen3_layer or any(re.search(r"\.[qk]_norm\.", name) for name in names),
        window=_window(flat),
        **flags,
    )


def write_config(arch: Architecture, target_dtype: object) -> dict[str, Any]:
    """The flat layout, with each fact under every key that some engine reads it from.

    The dtype is that of the target's own files, not of the head's tensors: SGLang runs the head in it.
    """
    config = {
        "architectures": ["LlamaForCausalLMEagle3" if arch.kind == "eagle3" else "LlamaForCausalLM"],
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
    if arch.kind == "eagle3":
        config |= {flag: getattr(arch, flag) for flag in NORM_FLAGS} | {
            "draft_vocab_size": arch.draft_vocab_size if arch.own_output else None,
            "num_aux_hidden_states": len(arch.taps),
            TAPS: list(arch.taps),  # vLLM and speculators count a layer's input
            "eagle_config": {TAPS: [tap - 1 for tap in arch.taps]},  # SGLang and SpecForge count its output
        }
    elif arch.narrow:
        config["architectures"] = ["DraftheadNarrowEagle1"]  # no engine has it, so none may think that it does
    return config


def disk_name(name: str, arch: Architecture) -> str:
    return name.replace("layers.0.", "midlayer.") if arch.kind == "eagle3" and arch.layers == 1 else name


def _check_flags(flat: dict[str, Any]) -> None:
    for key, value in flat.items():
        if key in _FIXED:
            if value != _FIXED[key]:
                raise ValueError(f"its config sets {key}={value}, and only {_FIXED[key]} is implemented")
        elif key not in (*_READ, "transformer_layer_config") and not _HARMLESS.fullmatch(key):
            switch = isinstance(value, int | float) and value
            if switch or _SOUNDS_MATHEMATICAL.search(key):
                raise ValueError(f"its config sets the unknown {key}={value}; remove it if it changes no arithmetic")


def _rotary(flat: dict[str, Any]) -> dict[str, Any]:
    rotary = flat.get("rope_scaling", {}) | flat.get("rope_parameters", {})
    rotary["rope_type"] = rotary.pop("type", None) or rotary.get("rope_type", "default")
    theta = rotary.setdefault("rope_theta", flat.get("rope_theta", 10000.0))
    if theta != flat.get("rope_theta", theta):
        raise ValueError(f"its config gives rope_theta as both {flat['rope_theta']} and {theta}")
    if rotary["rope_type"] not in ROTARY_TYPES or rotary.pop("partial_rotary_factor", 1) != 1:
        raise ValueError(f"its rotary settings {rotary} are not implemented; the types are {', '.join(ROTARY_TYPES)}")
    return rotary


def _taps(flat: dict[str, Any], nested: dict[str, Any], layers: int) -> tuple[int, ...]:
    inputs, outputs = sorted(flat.get(TAPS) or []), sorted(tap + 1 for tap in nested.get(TAPS) or [])
    if inputs and outputs and inputs != outputs:
        raise ValueError(f"its {TAPS} name layers {inputs} at the top level but {outputs} in eagle_config")
    taps = tuple(inputs or outputs) or default_taps(layers)
    check_taps(taps, layers)
    return taps


def _window(flat: dict[str, Any]) -> int | None:
    kinds = set(flat.get("layer_types", ()))
    if len(kinds) > 1 or kinds - {"full_attention", "sliding_attention"}:
        raise ValueError(f"its layer_types {sorted(kinds)} are not implemented; all layers must be of one kind")
    slides = kinds == {"sliding_attention"} if kinds else flat.get("use_sliding_window")
    return flat.get("sliding_window") if slides else None
