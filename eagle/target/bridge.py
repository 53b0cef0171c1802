"""Routes a transformers model's attention to ours, and finds out what its layers need."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from eagle.attention import Attend, LayerSpec

IMPLEMENTATION = "drafthead"


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if "probe" in options:
        return options["probe"](query, key, value, options), None
    if "attend" not in options:
        raise ValueError("its layers do not pass forward keywords on to their attention")
    attend: Attend = options["attend"]
    return attend(query.contiguous(), key.contiguous(), value.contiguous()), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def connect(model: PreTrainedModel) -> list[LayerSpec]:
    """Switch the model to our attention and return what each of its layers asks of it."""
    config, specs = model.config.get_text_config(), list[LayerSpec]()

    def probe(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if key.shape != value.shape:
            raise ValueError("its keys and values differ in width")
        specs.append(
            LayerSpec(
                kv_heads=key.shape[2],
                head_dim=key.shape[3],
                scale=options.get("scaling") or key.shape[3] ** -0.5,
                dtype=key.dtype,
                device=key.device,
                window=options.get("sliding_window") or _configured_window(config, len(specs)),
                softcap=options.get("softcap"),
                sinks=options.get("s_aux"),
            )
        )
        return torch.zeros_like(query).contiguous()

    model.set_attn_implementation(IMPLEMENTATION)
    tokens = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
    model.get_decoder()(tokens, use_cache=False, probe=probe)
    if len(specs) != config.num_hidden_layers:
        raise ValueError(
            f"{len(specs)} of its {config.num_hidden_layers} layers use transformers' attention interface; "
            "recurrent, convolutional and custom attention layers cannot verify a tree"
        )
    return specs


def _configured_window(config: Any, layer: int) -> int | None:
    """Some models apply their window only through the mask, which our attention does not read."""
    kinds = getattr(config, "layer_types", None)
    slides = kinds[layer] == "sliding_attention" if kinds else getattr(config, "use_sliding_window", True)
    return (getattr(config, "sliding_window", None) or None) if slides else None


def input_device(model: PreTrainedModel) -> torch.device:
    """Where the embedding runs. An offloaded weight is a placeholder, but its hook knows."""
    embedding = model.get_input_embeddings()
    placed = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return embedding.weight.device if placed is None else torch.device(placed)
