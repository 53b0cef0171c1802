"""One round: draft, verify, commit. It works on tensors alone, so that a CUDA graph can replay it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle.attention import CacheSpans, KVCache
from eagle.decoding.drafter import DraftBudget, Drafter
from eagle.decoding.tree import TARGET, Tree
from eagle.target import Target


class StepInput(NamedTuple):
    roots: Tensor  # [B]: each sequence's last token
    spans: CacheSpans  # in the target's cache, which holds all the other tokens
    budget: DraftBudget
    drafts: tuple[Any, ...]  # what each drafter has prepared, or None


class StepOutput(NamedTuple):
    tree: Tree
    features: Tensor  # [B, n, taps * H], along each path
    # [B, 2 + 2n], so that the host reads one tensor: how many of the path's nodes count, how many nodes were drafted,
    # the target's choice after each node of the path, and who proposed each.
    summary: Tensor


def speculative_step(
    target: Target,
    cache: KVCache,
    drafters: list[Drafter],
    taps: tuple[int, ...],
    end_phase: Callable[[str], None],
    inputs: StepInput,
) -> StepOutput:
    budget = inputs.budget
    tree = Tree.root(inputs.roots)
    for drafter, prepared in zip(drafters, inputs.drafts, strict=True):
        if prepared is not None:
            tree = drafter.propose(prepared, tree, budget)
    tree = budget.shape.choose_verified(tree)
    if tree.size > budget.max_nodes:
        raise RuntimeError(f"the drafters proposed {tree.size} nodes, and budget.max_nodes is {budget.max_nodes}")
    metadata = tree.attention_metadata(inputs.spans)
    end_phase("draft")

    final, features = target.forward(tree.tokens, cache, metadata, taps)
    choices = budget.sampler.choose(target.logits(final), tree)
    end_phase("verify")

    path, path_length = tree.accept(choices)
    if tree.size > 1:
        commit_path(cache, inputs.spans, path)
        features = features[torch.arange(len(path), device=path.device)[:, None], path]
    drafted = (tree.sources > TARGET).sum(1, keepdim=True)
    summary = torch.cat([path_length[:, None], drafted, choices.gather(1, path), tree.sources.gather(1, path)], 1)
    return StepOutput(tree, features, summary)


def commit_path(cache: KVCache, spans: CacheSpans, path: Tensor) -> None:
    """Move the keys and values of the nodes `path` [B, n] right behind their prefixes. The root is there already."""
    roots = (spans.starts + spans.lengths)[:, None]
    in_order = torch.arange(1, path.shape[1], device=path.device)
    cache.copy_slots((roots + path[:, 1:]).flatten(), (roots + in_order).flatten())
