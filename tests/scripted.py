"""Drafts that a test decides, made through the drafter protocol, and costs that it decides."""

import copy

import torch

from eagle import Engine
from eagle.decoding.costs import RoundCosts
from eagle.decoding.planner import Planner
from eagle.methods.autoregressive.drafter import AutoregressiveDrafter


def with_costs(monkeypatch, node, level):
    """A machine on which a pass takes 1 + `node` for each token, and a level of the head takes `level`."""
    tokens = [1, 2, 3, 4]
    costs = RoundCosts(tokens, [1 + node * n for n in tokens], narrow_level=level, wide_level=level, learns=False)
    monkeypatch.setattr(Planner, "_find_costs", lambda *_: costs)


def with_drafter(head, drafter_type):
    """A copy of the head that drafts with this class."""
    head = copy.deepcopy(head, {id(shared): shared for shared in head.shared.values()})
    head.drafter_type = drafter_type
    return head


def scripted_engine(engine, texts, right):
    """An engine whose drafts continue `texts` truly at each level where `right(level)` says so, and wrongly elsewhere.

    `texts` holds each prompt with its answer. The head still reads every feature, so its cache is a real one.
    """

    class Scripted(AutoregressiveDrafter):
        graph_safe = False

        def prepare(self, sequences, budget):
            return sequences, super().prepare(sequences, budget)

        def propose(self, inputs, tree, budget):
            sequences, pending = inputs
            super().propose(pending, tree, budget)
            parent = tree.parents
            for level in range(budget.depth):
                true = torch.tensor([[(texts[s.index] + [0] * 9)[len(s.tokens) + level]] for s in sequences])
                second = true if right(level) else (true + 2) % 256
                # The true token is the second sibling, so the accepted path is never already in place.
                tokens = torch.cat([(true + 1) % 256, second], 1)
                tree = tree.extend(tokens, parent.repeat(1, 2), torch.ones(len(sequences), 2))
                parent = torch.full_like(parent, tree.size - 1)
            return tree

    return Engine(engine.target, with_drafter(engine.head, Scripted), engine.settings)
