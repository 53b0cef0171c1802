"""Seeded property tests: the tensor functions against walks over Python lists."""

import random
from itertools import pairwise

import pytest
import torch

from eagle.decoding.tree import HEAD, LOOKUP, PADDING, Tree


def random_trees(rng, rows, size):
    """Few distinct tokens, so that matches and twin siblings are common."""
    parents = [[0] + [rng.randrange(max(0, node - 3), node) for node in range(1, size)] for _ in range(rows)]
    tree = Tree.root(torch.zeros(rows, dtype=torch.long))
    for node in range(1, size):
        above = torch.tensor([[row[node]] for row in parents])
        chances = torch.tensor([[rng.choice([0.0, 0.3, 0.7, 1.0])] for _ in range(rows)])
        tokens = torch.tensor([[rng.randrange(2)] for _ in range(rows)])
        tree = tree.extend(tokens, above, tree.scores.gather(1, above) * chances)
    tree.height = int(tree.depths.max())
    return tree


def path(tree, row, node):
    return [0] if node == 0 else [*path(tree, row, int(tree.parents[row, node])), node]


def texts(tree, row):
    nodes = [node for node in range(tree.size) if tree.sources[row, node] != PADDING]
    return sorted(tuple(tree.tokens[row, path(tree, row, node)[1:]].tolist()) for node in nodes)


@pytest.mark.parametrize("seed", range(40))
def test_acceptance_finds_the_longest_path_that_the_target_would_write(seed):
    rng = random.Random(seed)
    tree = random_trees(rng, 4, rng.randint(1, 24))
    choices = torch.tensor([[rng.randrange(2) for _ in range(tree.size)] for _ in range(4)])
    found, counts = tree.accept(choices)
    for row in range(4):
        paths = [path(tree, row, node) for node in range(tree.size)]
        right = [p for p in paths if all(tree.tokens[row, b] == choices[row, a] for a, b in pairwise(p))]
        assert found[row, : counts[row]].tolist() in right
        assert counts[row] == max(map(len, right))
        assert [line.nonzero()[:, 0].tolist() for line in tree.mask[row]] == paths


@pytest.mark.parametrize("seed", range(20))
def test_reranking_keeps_a_tree_of_the_likeliest_nodes(seed):
    rng = random.Random(seed)
    tree, size = random_trees(rng, 3, 20), rng.randint(1, 19)
    best = tree.best(size)
    for row in range(3):
        assert set(texts(best, row)) <= set(texts(tree, row))
        assert sorted(best.scores[row].tolist()) == sorted(tree.scores[row].tolist())[-size:]
        assert best.depths[row].tolist() == [len(path(best, row, node)) - 1 for node in range(size)]


@pytest.mark.parametrize("seed", range(30))
def test_a_grafted_branch_adds_only_the_nodes_that_the_tree_lacks(seed):
    rng = random.Random(seed)
    tree = random_trees(rng, 3, rng.randint(1, 8))
    branches = [[rng.randrange(2) for _ in range(rng.randint(0, 4))] for _ in range(3)]
    padded = torch.tensor([branch + [-1] * (4 - len(branch)) for branch in branches])
    grown = tree.graft(padded, torch.tensor([[0.9, 0.8, 0.7, 0.6]] * 3))
    for row, branch in enumerate(branches):
        added = {tuple(branch[:n]) for n in range(len(branch) + 1)} - set(texts(tree, row))
        assert texts(grown, row) == sorted([*texts(tree, row), *added])
        assert (grown.sources[row] == LOOKUP).sum() == len(added)
        assert (grown.sources[row] == HEAD).sum() == tree.size - 1
        assert (grown.scores[row] <= grown.scores[row, grown.parents[row]]).all()
