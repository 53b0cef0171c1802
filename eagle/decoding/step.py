"""One round: draft, verify, commit. It works on tensors alone, so that a graph can replay it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle.attention import CacheSpans, KVCache
from eagle.decoding.drafter import DraftBudget, Drafter
from eagle.decoding.sampling import Sampler
from eagle.decoding.shapes import Draft
from eagle.decoding.tree import TARGET, Tree
from eagle.target import Target


class DraftInput(NamedTuple):
    roots: Tensor  # [B]: each sequence's last token
    budget: DraftBudget
    prepared: tuple[Any, ...]  # by each drafter, or None


class VerifyInput(NamedTuple):
    tree: Tree
    spans: CacheSpans  # in the target's cache, which holds all tokens before the roots
    sampler: Sampler
    may_branch: bool = False  # on what its tensors hold, which a GPU would have to wait for


class Verified(NamedTuple):
    features: Tensor  # [B, n, taps * H], along each path
    # [B, 2 + 2n], so that the host reads one tensor: how many of the path's nodes count, how many nodes were drafted,
    # the target's choice after each node of the path, and who proposed each.
    summary: Tensor


def draft_step(drafters: list[Drafter], inputs: DraftInput) -> Draft:
    budget = inputs.budget
    tree = Tree.root(inputs.roots)
    for drafter, prepared in zip(drafters, inputs.prepared, strict=True):
        if prepared is not None:
            tree = drafter.propose(prepared, tree, budget)
    draft = budget.shape.finish(tree)
    if draft.size is None and tree.size > budget.max_nodes:
        raise RuntimeError(f"the drafters proposed {tree.size} nodes, and budget.max_nodes is {budget.max_nodes}")
    return draft


def verify_step(target: Target, cache: KVCache, taps: tuple[int, ...], inputs: VerifyInput) -> Verified:
    tree, spans, sampler, may_branch = inputs
    final, features = target.forward(tree.tokens, cache, tree.attention_metadata(spans), taps)
    choices = sampler.choose(target.logits(final), tree)

    path, path_length = tree.accept(choices)
    if tree.size > 1 and not (may_branch and _is_in_place(path)):
        commit_path(cache, spans, path)
        features = features[torch.arange(len(path), device=path.device)[:, None], path]
    features = features[:, : path.shape[1]]
    drafted = (tree.sources > TARGET).sum(1, keepdim=True)
    summary = torch.cat([path_length[:, None], drafted, choices.gather(1, path), tree.sources.gather(1, path)], 1)
    return Verified(features, summary)


def _is_in_place(path: Tensor) -> bool:
    """Whether each path [B, n] is its tree's first nodes, as in a chain."""
    return not (path != torch.arange(path.shape[1], device=path.device)).any()


def commit_path(cache: KVCache, spans: CacheSpans, path: Tensor) -> None:
    """Move the keys and values of the nodes `path` [B, n] right behind their prefixes. The root is there already."""
    roots = (spans.starts + spans.lengths)[:, None]
    in_order = torch.arange(1, path.shape[1], device=path.device)
    cache.copy_slots((roots + path[:, 1:]).flatten(), (roots + in_order).flatten())
