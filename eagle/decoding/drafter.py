"""The protocol that every drafter follows, and the level loop that most heads use to grow a tree."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from eagle.attention import LayerSpec
from eagle.backends.sampling import likeliest
from eagle.config import DecodeConfig
from eagle.decoding.pool import CachePool
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Sequence
from eagle.decoding.shapes import TreeShape
from eagle.decoding.tree import Tree
from eagle.plugins import Registry
from eagle.target import Target

NODES_PER_DRAFTER = 64  # what each drafter may add to a tree, beyond what the round's shape allows


class DraftContext(NamedTuple):
    """What a drafter is made with. It serves one batch."""

    target: Target
    settings: DecodeConfig
    pool: CachePool


class GraphSize(NamedTuple):
    """The fixed sizes of a round in a graph."""

    batch_size: int  # at least the number of sequences
    new_tokens: int  # no sequence has gained more in the round before


class DraftBudget(NamedTuple):
    """What one round allows."""

    shape: TreeShape
    depth: int  # the most levels for the head to draft
    max_nodes: int  # the most that the tree may have in the end
    sampler: Sampler
    graph: GraphSize | None = None


class Drafter:
    """Proposes tokens for the target to verify. Whatever it proposes, the output stays the target's own.

    Only `propose` must be overridden. For each sequence, a drafter hears `start`, then `observe` for every part of the
    prompt and after every round, and last `finish`.
    """

    taps: tuple[int, ...] = ()  # whose features `observe` gets

    # True if `prepare` returns tensors of the sizes in `budget.graph`, and `propose` only computes with tensors.
    graph_safe = False

    def __init__(self, context: DraftContext) -> None:
        self.context = context

    def start(self, sequence: Sequence) -> None:
        """The sequence has joined the batch."""

    def observe(self, sequence: Sequence, features: Tensor) -> None:
        """The target has committed n more tokens, up to `sequence.num_cached`. `features` is [n, len(taps) * H]."""

    def read_ahead(self, sequence: Sequence) -> None:
        """A draft is expected once this sequence's prefill ends, so work that was put off can be done now."""

    def prepare(self, sequences: list[Sequence], budget: DraftBudget) -> Any:
        """Whatever `propose` needs for this round. None proposes nothing."""
        return sequences

    def propose(self, inputs: Any, tree: Tree, budget: DraftBudget) -> Tree:
        """`tree` with this drafter's nodes added, by `grow_tree` or `Tree.graft`. It must change no state."""
        raise NotImplementedError

    def finish(self, sequence: Sequence) -> None:
        """The sequence has left the batch."""


class DraftHead(Protocol):
    """A head that is ready to decode, as far as this package knows it."""

    specs: list[LayerSpec]  # of its own cache
    vocabulary: Tensor  # the target's id of each token that it can propose
    max_depth: int | None
    drafter_type: type[Drafter]

    def drafter(self, context: DraftContext) -> Drafter: ...

    def describe(self) -> dict[str, Any]: ...


DRAFTERS: Registry[type[Drafter]] = Registry("drafter")


def register_drafter[DrafterType: type[Drafter]](name: str) -> Callable[[DrafterType], DrafterType]:
    """A class decorator, after which `decode.drafters=[NAME]` adds that drafter's proposals to the head's."""

    def register(drafter: DrafterType) -> DrafterType:
        DRAFTERS.add(name, drafter, defined_by=drafter)
        return drafter

    return register


# (a depth, each frontier node's parent [B, F] as an index in the previous frontier, the nodes' tokens [B, F]) ->
# the logits of their children [B, F, vocabulary], or [B, 1, vocabulary] if those are the same under every node
NextLogits = Callable[[int, Tensor, Tensor], Tensor]


def grow_tree(tree: Tree, budget: DraftBudget, vocabulary: Tensor, logits: Tensor, next_logits: NextLogits) -> Tree:
    """Grow the budget's shape under the roots, level by level. `logits` [B, 1, vocabulary] are the roots' own."""
    shape = budget.shape
    frontier = tree.parents  # [B, F]: the nodes whose children come next
    for level in range(budget.depth):
        logits = budget.sampler.steer(logits, vocabulary, level)
        probabilities, ids = likeliest(logits, shape.branches)
        parents = frontier[..., None].expand(-1, -1, shape.branches)
        chances = shape.weigh(level, probabilities.expand_as(parents))
        scores = (tree.scores.gather(1, frontier)[..., None] * chances).flatten(1)
        tokens = vocabulary.take(ids.expand_as(parents).flatten(1))
        first_new_node = tree.size
        tree = tree.extend(tokens, parents.flatten(1), scores)

        chosen = shape.expand(level, tree, scores) if level + 1 < budget.depth else None
        if chosen is None:
            break
        frontier = first_new_node + chosen
        logits = next_logits(level + 1, chosen // shape.branches, tokens.gather(1, chosen))
    return shape.prune(tree)
