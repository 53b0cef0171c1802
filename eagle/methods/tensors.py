"""Functions on a head's tensors, by their names in the module."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from eagle.methods.architecture import Architecture
from eagle.target import Target
from eagle.target.identity import weight_digests

Tensors = dict[str, Tensor]
EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"


def head_digest(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Tells one head from another, by the tensors that loading and exporting leave as they are."""
    may_change = (EMBEDDING, OUTPUT, ".bias")
    return weight_digests((name, tensor) for name, tensor in tensors.items() if not name.endswith(may_change))


def with_vocabulary_maps(tensors: Tensors, arch: Architecture) -> Tensors:
    """Adds `t2d`, which says of each target token whether the draft vocabulary has it. A full one needs no map."""
    if arch.draft_vocab_size == arch.vocab_size:
        return {name: tensor for name, tensor in tensors.items() if name != "d2t"}
    target_ids = torch.arange(arch.draft_vocab_size) + tensors["d2t"].cpu()
    return tensors | {"t2d": torch.zeros(arch.vocab_size, dtype=torch.bool).index_fill_(0, target_ids, True)}


def share_embedding[Arch: Architecture](arch: Arch, tensors: Tensors, target: Target) -> tuple[Arch, Tensors]:
    """Drop the head's embedding if it is the target's, value for value."""
    if arch.own_embedding and not arch.narrow and _equal(tensors[EMBEDDING], target.embedding_table()):
        return replace(arch, own_embedding=False), _without(tensors, EMBEDDING)
    return arch, tensors


def share_output[Arch: Architecture](arch: Arch, tensors: Tensors, target: Target) -> tuple[Arch, Tensors]:
    """The same for the output layer. The head then also gets any scale or cap that the target applies to logits."""
    if arch.own_output and not arch.narrow and arch.draft_vocab_size == arch.vocab_size:
        weight, bias = target.output_weights()
        if not bias.any() and _equal(tensors[OUTPUT], weight):
            return replace(arch, own_output=False), _without(tensors, OUTPUT)
    return arch, tensors


def _equal(own: Tensor, targets: Tensor) -> bool:
    return torch.equal(own, targets.to("cpu", own.dtype))


def _without(tensors: Tensors, dropped: str) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != dropped}
