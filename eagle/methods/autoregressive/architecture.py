"""The shape of a head's transformer layers, and how it follows from the target's config."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig, PreTrainedConfig

from eagle.config import HeadConfig
from eagle.errors import UserError
from eagle.methods.architecture import Architecture
from eagle.target.identity import rotary_settings
from eagle.target.model import context_limit

# The other rotary types change with the length of the pass, so a cached key would go stale.
ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, kw_only=True)
class TransformerArchitecture(Architecture):
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int
    norm_eps: float
    rotary: dict[str, Any]
    max_positions: int
    fc_bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    window: int | None = None

    def llama_config(self) -> LlamaConfig:
        """For the parts of a head that are transformers' own: the MLP and the rotary tables."""
        return LlamaConfig(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_attention_heads=1,
            head_dim=self.head_dim,
            rope_parameters=dict(self.rotary),
            max_position_embeddings=self.max_positions,
        )


def derive_transformer(settings: HeadConfig, target: PreTrainedConfig) -> TransformerArchitecture:
    """A head on the target's final state. It keeps the target's head dimension; its heads and MLP follow its width."""
    target_width = target.hidden_size
    target_heads = target.num_attention_heads
    width = settings.hidden_size or target_width
    if width > target_width or width * target_heads % target_width:
        step = target_width // math.gcd(target_width, target_heads)
        raise UserError(
            f"head.hidden_size={width} is impossible: it must be a multiple of {step}, one attention "
            f"head's share, and at most the target's {target_width}"
        )
    heads = width * target_heads // target_width
    if heads % (settings.kv_heads or 1):
        raise UserError(f"head.kv_heads={settings.kv_heads} must divide the head's {heads} attention heads")
    target_kv_heads = getattr(target, "num_key_value_heads", None) or target_heads
    default_kv_heads = max(count for count in range(1, target_kv_heads + 1) if heads % count == 0)
    # One expert, which is what a mixture's config gives, is too small to stand alone.
    target_mlp = max(getattr(target, "intermediate_size", None) or 4 * target_width, 2 * target_width)
    return TransformerArchitecture(
        kind=settings.kind,
        hidden_size=width,
        target_hidden_size=target_width,
        vocab_size=target.vocab_size,
        draft_vocab_size=target.vocab_size,
        taps=(target.num_hidden_layers,),
        own_embedding=width != target_width,
        options=settings.options,
        intermediate_size=settings.intermediate_size or target_mlp * width // target_width,
        heads=heads,
        kv_heads=settings.kv_heads or default_kv_heads,
        head_dim=getattr(target, "head_dim", None) or target_width // target_heads,
        layers=settings.layers,
        norm_eps=getattr(target, "rms_norm_eps", None) or 1e-5,
        rotary=_rotary(target),
        max_positions=context_limit(target),
    )


def _rotary(target: PreTrainedConfig) -> dict[str, Any]:
    rotary = {"rope_type": "default", "rope_theta": 10000.0} | rotary_settings(target)
    rotary.pop("partial_rotary_factor", None)
    if rotary["rope_type"] not in ROTARY_TYPES:
        return {"rope_type": "default", "rope_theta": rotary["rope_theta"]}
    return rotary
