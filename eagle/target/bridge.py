"""Routes a transformers model's attention to ours, and finds out what its layers need."""

import logging
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from eagle.attention import Attend, LayerSpec
from eagle.errors import UserError
from eagle.target.masks import MaskReader

log = logging.getLogger(__name__)

IMPLEMENTATION = "drafthead"  # it has no mask builder, so transformers builds no masks for it
PROBE_IMPLEMENTATION = "drafthead_probe"

APPLIED_KEYWORDS = {"scaling", "softcap", "s_aux"}
# These reach attention without changing its result. Flash kernels read the last two in place of the mask.
INERT_KEYWORDS = {
    "cache_position",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "use_cache",
    "is_causal",
    "sliding_window",
}


class _Probe:
    """Notes what each layer asks of its attention, during a pass over one token."""

    def __init__(self, context: int) -> None:
        self.masks = MaskReader(context)
        self.specs: list[LayerSpec] = []

    def note(self, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> None:
        """key and value are [1, kv_heads, 1, d]."""
        if key.shape != value.shape:
            raise UserError("its keys and values differ in width")
        for name in sorted(options.keys() - APPLIED_KEYWORDS - INERT_KEYWORDS):
            if _is_set(options[name]):
                raise UserError(f"its attention takes `{name}`, which tree attention would ignore")
        _, kv_heads, _, head_dim = key.shape
        spec = LayerSpec(
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=options.get("scaling") or head_dim**-0.5,
            dtype=key.dtype,
            device=key.device,
            window=self.masks.window(mask),
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )
        self.specs.append(spec)


# Forward keywords do not reach a mask builder, so the running probe cannot be passed as one.
_probe: ContextVar[_Probe] = ContextVar("probe")


def _is_set(value: Any) -> bool:
    """False for the values that switch an option off, such as a dropout of 0."""
    return isinstance(value, Tensor) or bool(value)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    attend: Attend = options["attend"]
    return attend(query.contiguous(), key.contiguous(), value.contiguous()), None


def _probe_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if "attend" not in options:
        raise UserError("its layers do not pass forward keywords on to their attention")
    _probe.get().note(key, value, attention_mask, options)
    return torch.zeros_like(query).transpose(1, 2).contiguous(), None


def _probe_mask(**arguments: Any) -> Tensor:
    return _probe.get().masks.build(**arguments)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionInterface.register(PROBE_IMPLEMENTATION, _probe_attention)
AttentionMaskInterface.register(PROBE_IMPLEMENTATION, _probe_mask)


def connect(model: PreTrainedModel, context: int) -> tuple[list[LayerSpec], nn.ModuleList]:
    """Switch the model to our attention. Returns what each of its layers asks of attention, and those layers.

    Its decoder then takes an `Attention` as the keyword `attend`.
    """
    config = model.config.get_text_config()
    probe = _Probe(context)
    tokens = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
    model.set_attn_implementation(PROBE_IMPLEMENTATION)
    previous = _probe.set(probe)
    try:
        model.get_decoder()(tokens, use_cache=False, attend=None)
    finally:
        _probe.reset(previous)
    if len(probe.specs) != config.num_hidden_layers:
        raise UserError(
            f"{len(probe.specs)} of its {config.num_hidden_layers} layers use transformers' attention interface; "
            "recurrent, convolutional and custom attention layers cannot verify a tree"
        )
    model.set_attn_implementation(IMPLEMENTATION)
    _warn_of_a_shorter_cache(model, probe.specs, context)
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    layers = next(module for module in lists if len(module) == config.num_hidden_layers)
    for index, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(_select_attend, index), with_kwargs=True)
    return probe.specs, layers


def _select_attend(index: int, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Hands a layer its own `Attend`. Hooks run outside a compiled layer, so one graph can serve every layer."""
    return args, kwargs | {"attend": kwargs["attend"][index]}


def _warn_of_a_shorter_cache(model: PreTrainedModel, specs: list[LayerSpec], context: int) -> None:
    """transformers sizes its cache from the config, so `generate` can forget tokens that the model attends to."""
    for layer, spec in zip(DynamicCache(config=model.config).layers, specs, strict=False):
        kept = getattr(layer, "sliding_window", None)
        if kept and kept < (spec.window or context):
            log.warning(
                "%s does not apply the sliding_window=%d of its config. Decoding follows the model, so past that "
                "length it equals transformers' generate only with use_cache=False, or without that key.",
                type(model).__name__,
                kept,
            )
            return


def input_device(model: PreTrainedModel) -> torch.device:
    """Where the embedding runs. An offloaded weight is a placeholder, but its hook knows."""
    embedding = model.get_input_embeddings()
    placed = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return next(embedding.parameters()).device if placed is None else torch.device(placed)
