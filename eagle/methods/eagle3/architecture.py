"""EAGLE-3's settings, with their defaults."""

from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from eagle.config import HeadConfig
from eagle.errors import UserError
from eagle.methods.architecture import check_taps, default_taps
from eagle.methods.autoregressive.architecture import TransformerArchitecture, derive_transformer
from eagle.methods.vocabulary import default_draft_vocab_size


@dataclass(frozen=True, kw_only=True)
class Eagle3Architecture(TransformerArchitecture):
    """With `fc_norm` and `norm_output` it is EAGLE 3.1."""

    fc_norm: bool = False  # a norm on each tap
    norm_output: bool = False  # the next level starts from the normed state
    norm_before_fc: bool = False  # one norm over all taps
    norm_before_residual: bool = False  # the first layer's residual starts from the normed state


def derive_eagle3(settings: HeadConfig, target: PreTrainedConfig) -> Eagle3Architecture:
    transformer = derive_transformer(settings, target)
    taps = default_taps(target.num_hidden_layers) if settings.taps is None else tuple(settings.taps)
    check_taps(taps, target.num_hidden_layers)
    draft_vocab_size = settings.draft_vocab_size or default_draft_vocab_size(target.vocab_size)
    if draft_vocab_size > target.vocab_size:
        raise UserError(f"head.draft_vocab_size={draft_vocab_size} exceeds the target's {target.vocab_size}")
    transformer = replace(transformer, taps=taps, draft_vocab_size=draft_vocab_size, own_output=True)
    return Eagle3Architecture(
        **vars(transformer),
        fc_norm=not settings.norm_before_fc if settings.fc_norm is None else settings.fc_norm,
        norm_output=settings.norm_output is not False,
        norm_before_fc=bool(settings.norm_before_fc),
        norm_before_residual=bool(settings.norm_before_residual),
    )
