"""Runs a round's two steps: eagerly, as two CPU graphs, or as one CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from eagle.attention import CacheSpans, KVCache
from eagle.backends import attempt
from eagle.backends.cuda.graphs import CudaGraphs
from eagle.backends.graphs import Graphs
from eagle.decoding.clock import PhaseClock
from eagle.decoding.drafter import Drafter
from eagle.decoding.shapes import Draft
from eagle.decoding.step import DraftInput, Verified, VerifyInput, draft_step, verify_step
from eagle.decoding.tree import Tree
from eagle.target import Target

# Past this, a CPU graph saves little of a pass's time, and would keep a row of logits for each token.
MOST_REPLAYED_TOKENS = 16


class RoundOutput(NamedTuple):
    draft: Draft
    tree: Tree  # the part of the draft that was verified
    verified: Verified
    draft_seconds: float | None  # None in a CUDA graph


class Launcher:
    def __init__(
        self, target: Target, cache: KVCache, drafters: list[Drafter], taps: tuple[int, ...], graphs: Graphs | None
    ) -> None:
        self._draft = partial(draft_step, drafters)
        self._verify = partial(verify_step, target, cache, taps)
        self.graphs = graphs
        self._key = taps, tuple(type(drafter).__qualname__ for drafter in drafters)
        self._can_replay_drafts = all(drafter.graph_safe for drafter in drafters)
        self.clock = PhaseClock(target.device if target.device.type == "cuda" and graphs is None else None)

    @property
    def in_cuda_graphs(self) -> bool:
        return isinstance(self.graphs, CudaGraphs)

    def replays(self, tokens: int) -> bool:
        """Whether a step over so many tokens may be a CPU graph."""
        return self.graphs is not None and tokens <= MOST_REPLAYED_TOKENS

    def run_round(self, inputs: DraftInput, spans: CacheSpans) -> RoundOutput:
        if self.in_cuda_graphs:
            return self._replay("round", partial(_whole_round, self._draft, self._verify), (inputs, spans))

        is_static = inputs.budget.graph is not None
        if all(prepared is None for prepared in inputs.prepared):
            draft = Draft(Tree.root(inputs.roots), levels=0)
        elif is_static and self._can_replay_drafts:
            draft = self._replay("draft", self._draft, inputs)
        else:
            draft = self._draft(inputs)
        tree = draft.tree if draft.size is None else draft.tree.first(int(draft.size))
        draft_seconds = self.clock.end_phase("draft")

        to_verify = VerifyInput(tree, spans, inputs.budget.sampler, may_branch=tree.tokens.is_cpu)
        if is_static and self.replays(tree.tokens.numel()):
            return RoundOutput(draft, tree, self._replay("verify", self._verify, to_verify), draft_seconds)
        return RoundOutput(draft, tree, self._verify(to_verify), draft_seconds)

    def _replay(self, name: str, function: Callable[[Any], Any], inputs: Any) -> Any:
        if self.graphs:
            with attempt("Decoding", "CUDA graphs" if self.in_cuda_graphs else "CPU graphs"):
                return self.graphs.run((name, self._key), function, inputs)
            self.graphs = None
        return function(inputs)


def _whole_round(
    draft: Callable[[DraftInput], Draft], verify: Callable[[VerifyInput], Verified], both: tuple[DraftInput, CacheSpans]
) -> RoundOutput:
    inputs, spans = both
    drafted = draft(inputs)
    return RoundOutput(drafted, drafted.tree, verify(VerifyInput(drafted.tree, spans, inputs.budget.sampler)), None)
