"""One prompt on its way through the engine, and what it leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from eagle.config import DecodeConfig
from eagle.decoding.text import TextStream
from eagle.decoding.tree import HEAD, LOOKUP, TARGET, Tree
from eagle.target import Target


class Round(NamedTuple):
    """One verification of one row. Only emitted tokens count, and the last of them is the target's own."""

    context: int  # tokens in the row before it
    drafted: int  # nodes verified, root apart
    head: int  # accepted tokens that the head proposed
    lookup: int  # accepted tokens that only prompt lookup proposed

    @property
    def accepted(self) -> int:
        return self.head + self.lookup


def acceptance_length(rounds: Sequence[Round]) -> float:
    """1 + accepted draft tokens / verification rounds, pooled."""
    return 1 + sum(round_.accepted for round_ in rounds) / max(len(rounds), 1)


@dataclass
class Generation:
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)  # the new tokens, end token included
    text: str = ""
    finish_reason: str | None = None  # "end", "stop", "length" or "error"
    error: str | None = None
    rounds: list[Round] = field(default_factory=list)
    features: Tensor | None = None  # [prompt and new tokens - 1, taps * H], where taps were asked for

    @property
    def acceptance_length(self) -> float:
        return acceptance_length(self.rounds)


@dataclass
class Update:
    """What one step added to one prompt's generation."""

    index: int  # of the prompt
    token_ids: list[int]
    sources: list[str]  # who proposed each token: "head", "lookup" or "target"
    text: str
    generation: Generation  # everything so far; complete once it has a finish_reason
    pieces: list[str] = field(default_factory=list)  # the part of `text` that each token completed
    tree: Tree | None = None  # the trees that were verified, of which this prompt's is number `slot`
    slot: int = 0


SOURCE_NAMES = {TARGET: "target", HEAD: "head", LOOKUP: "lookup"}


class Row:
    """The tokens of one prompt, and the rules that end it."""

    def __init__(self, index: int, prompt: list[int], settings: DecodeConfig, seed: int, target: Target) -> None:
        if not prompt:
            raise ValueError("the prompt is empty")
        if len(prompt) >= target.max_positions:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in the target's context of "
                f"{target.max_positions}"
            )
        if min(prompt) < 0 or max(prompt) >= target.vocab_size:
            raise ValueError(f"the prompt has token ids outside the target's vocabulary of {target.vocab_size}")
        self.index, self.settings, self.seed = index, settings, seed
        self.tokens = list(prompt)
        self.limit = min(len(prompt) + settings.max_new_tokens, target.max_positions)
        self.generation = Generation(list(prompt))
        self.unread: list[Tensor] = []  # features [n, width] that the head has not been fed yet
        self.captured: list[Tensor] = []
        self.end_tokens = target.end_tokens
        self._text = TextStream(target.chat, prompt, settings.stop)

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    def emit(self, tokens: list[int], sources: list[int], drafted: int | None = None) -> Update:
        """Take tokens up to the first that ends the row. `drafted` is None for the token after prefill."""
        generation, context, pieces = self.generation, len(self.tokens), list[str]()
        for token in tokens:
            self.tokens.append(token)
            pieces.append(self._text.add(token))
            if token in self.end_tokens or self._text.stopped or not self.room:
                pieces[-1] += self._text.flush()
                ended = "end" if token in self.end_tokens else "length"
                generation.finish_reason = "stop" if self._text.stopped else ended
                break
        tokens, text = self.tokens[context:], "".join(pieces)
        sources = [*sources[: len(tokens) - 1], TARGET]
        generation.token_ids += tokens
        generation.text += text
        if drafted is not None:
            generation.rounds.append(Round(context, drafted, sources.count(HEAD), sources.count(LOOKUP)))
        return Update(self.index, tokens, [SOURCE_NAMES[source] for source in sources], text, generation, pieces)
