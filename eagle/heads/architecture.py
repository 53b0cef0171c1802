"""Everything that fixes a head's tensors and mathematics, and how it follows from the target's config."""

from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig, PreTrainedConfig

from eagle.config import HeadConfig
from eagle.target.identity import rotary_settings
from eagle.target.model import context_limit

# The other rotary types change with the length of the pass, so a cached key would go stale.
ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    kind: str
    hidden_size: int
    target_hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int
    norm_eps: float
    rotary: dict[str, Any]
    max_positions: int
    vocab_size: int
    draft_vocab_size: int
    taps: tuple[int, ...]
    own_embedding: bool
    own_output: bool
    fc_bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False

    @property
    def narrow(self) -> bool:
        return self.hidden_size != self.target_hidden_size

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


def default_taps(layers: int) -> tuple[int, ...]:
    """Low, middle and high. The published choice collides below 7 layers, so those use the ends."""
    return (2, layers // 2, layers - 3) if layers >= 7 else tuple(sorted({0, layers // 2, layers - 1}))


def check_taps(taps: tuple[int, ...], layers: int) -> None:
    if not taps or list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] >= layers:
        raise ValueError(
            f"head.taps={list(taps)} must be ascending, without duplicates, and from 0 to {layers - 1}: "
            f"each names the layer whose input is read, and the target has {layers}"
        )


def derive_architecture(head: HeadConfig, config: PreTrainedConfig) -> Architecture:
    """The head keeps the target's head dimension. Its heads and MLP shrink in step with its width."""
    target = config.get_text_config()
    full, full_heads, layers = target.hidden_size, target.num_attention_heads, target.num_hidden_layers
    width = head.hidden_size or full
    if width > full or width * full_heads % full:
        widths = [full * count // full_heads for count in range(1, full_heads + 1) if full * count % full_heads == 0]
        raise ValueError(
            f"head.hidden_size={width} is impossible: it must be a multiple of {widths[0]}, one attention "
            f"head's share, and at most the target's {full}"
        )
    heads = width * full_heads // full
    if heads % (head.kv_heads or 1):
        raise ValueError(f"head.kv_heads={head.kv_heads} must divide the head's {heads} attention heads")
    kv_heads = getattr(target, "num_key_value_heads", None) or full_heads
    vocab_size, eagle3 = target.vocab_size, head.kind == "eagle3"
    taps: tuple[int, ...] = (layers,)
    draft_vocab_size = vocab_size
    if eagle3:
        taps = default_taps(layers) if head.taps is None else tuple(head.taps)
        check_taps(taps, layers)
        draft_vocab_size = head.draft_vocab_size or min(max(vocab_size // 384 * 64, 4096), 32000, vocab_size)
    if draft_vocab_size > vocab_size:
        raise ValueError(f"head.draft_vocab_size={draft_vocab_size} exceeds the target's {vocab_size}")
    rotary = {"rope_type": "default", "rope_theta": 10000.0} | rotary_settings(target)
    rotary.pop("partial_rotary_factor", None)
    if rotary["rope_type"] not in ROTARY_TYPES:
        rotary = {"rope_type": "default", "rope_theta": rotary["rope_theta"]}
    # One expert, which is what a mixture's config gives, is too small to stand alone.
    mlp = max(getattr(target, "intermediate_size", None) or 4 * full, 2 * full)
    return Architecture(
        kind=head.kind,
        hidden_size=width,
        target_hidden_size=full,
        intermediate_size=head.intermediate_size or mlp * width // full,
        heads=heads,
        kv_heads=head.kv_heads or max(count for count in range(1, kv_heads + 1) if heads % count == 0),
        head_dim=getattr(target, "head_dim", None) or full // full_heads,
        layers=head.layers,
        norm_eps=getattr(target, "rms_norm_eps", None) or 1e-5,
        rotary=rotary,
        max_positions=context_limit(target),
        vocab_size=vocab_size,
        draft_vocab_size=draft_vocab_size,
        taps=taps,
        own_embedding=width != full,
        own_output=eagle3,
        fc_norm=eagle3 and (not head.norm_before_fc if head.fc_norm is None else head.fc_norm),
        norm_output=eagle3 and head.norm_output is not False,
        norm_before_fc=bool(head.norm_before_fc),
        norm_before_residual=bool(head.norm_before_residual),
    )
