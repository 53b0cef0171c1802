"""Reads the configs that other tools write for EAGLE heads, strictly: no key that changes arithmetic goes unseen.

The flat layout is the original authors', SpecForge's and ours. speculators nests the layer's config.
"""

import re
from typing import Any

from eagle.errors import UserError
from eagle.methods.autoregressive.architecture import ROTARY_TYPES
from eagle.methods.layout import Config

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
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
    layer_types use_aux_norm transformer_layer_config {TAPS_KEY} {" ".join(NORM_FLAGS)}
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


def flatten(config: Config) -> Config:
    """The keys of a config and of its nested parts, without those that are null. Raises for an unknown one."""
    layer = config.get("transformer_layer_config") or {}
    nested = {key: value for key, value in (config.get("eagle_config") or {}).items() if key != TAPS_KEY}
    flat = {key: value for key, value in (layer | nested | config).items() if value is not None}
    for key, value in flat.items():
        _check_key(key, value)
    for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"):
        if not isinstance(flat.get(key), int):
            raise UserError(f"its config has no {key}")
    return flat


def read_norm_flags(flat: Config) -> dict[str, bool]:
    flags = {flag: bool(flat.get(flag)) for flag in NORM_FLAGS}
    flags["fc_norm"] |= bool(flat.get("use_aux_norm"))
    flags["norm_before_residual"] = bool(flat.get("norm_before_residual", is_speculators(flat)))
    return flags


def is_speculators(config: Config) -> bool:
    return config.get("speculators_model_type") is not None


def read_rotary(flat: Config) -> dict[str, Any]:
    rotary = flat.get("rope_scaling", {}) | flat.get("rope_parameters", {})
    rotary["rope_type"] = rotary.pop("type", None) or rotary.get("rope_type", "default")
    theta = rotary.setdefault("rope_theta", flat.get("rope_theta", 10000.0))
    if theta != flat.get("rope_theta", theta):
        raise UserError(f"its config gives rope_theta as both {flat['rope_theta']} and {theta}")
    if rotary["rope_type"] not in ROTARY_TYPES or rotary.pop("partial_rotary_factor", 1) != 1:
        raise UserError(f"its rotary settings {rotary} are not implemented; the types are {', '.join(ROTARY_TYPES)}")
    return rotary


def read_window(flat: Config) -> int | None:
    layer_types = set(flat.get("layer_types", ()))
    if len(layer_types) > 1 or layer_types - {"full_attention", "sliding_attention"}:
        raise UserError(f"its layer_types {sorted(layer_types)} are not implemented; all layers must be of one kind")
    slides = layer_types == {"sliding_attention"} if layer_types else flat.get("use_sliding_window")
    return flat.get("sliding_window") if slides else None


def _check_key(key: str, value: Any) -> None:
    if key in _FIXED:
        if value != _FIXED[key]:
            raise UserError(f"its config sets {key}={value}, and only {_FIXED[key]} is implemented")
    elif key not in _READ and not _HARMLESS.fullmatch(key):
        is_switched_on = isinstance(value, int | float) and value
        if is_switched_on or _SOUNDS_MATHEMATICAL.search(key):
            raise UserError(f"its config sets the unknown {key}={value}; remove it if it changes no arithmetic")
