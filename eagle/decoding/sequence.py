"""One prompt on its way through the engine, and what it leaves."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from eagle.attention import Extent
from eagle.config import DecodeConfig
from eagle.decoding.text import TextStream
from eagle.decoding.tree import HEAD, LOOKUP, SOURCE_NAMES, TARGET, Tree
from eagle.errors import UserError
from eagle.target import Target


class Round(NamedTuple):
    """One verification of one sequence. Only emitted tokens count, and the last of them is the target's own."""

    context: int  # the sequence's tokens before it
    drafted: int  # nodes verified, apart from the root
    head: int  # accepted tokens that the head proposed
    lookup: int  # accepted tokens that only prompt lookup, or another drafter beside the head, proposed

    @property
    def accepted(self) -> int:
        return self.head + self.lookup


def acceptance_length(rounds: list[Round]) -> float:
    """1 + accepted draft tokens / verification rounds, pooled."""
    return 1 + sum(round_.accepted for round_ in rounds) / max(len(rounds), 1)


@dataclass
class Generation:
    """The answer to one prompt."""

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
    generation: Generation  # everything so far; it is complete once it has a finish_reason
    pieces: list[str] = field(default_factory=list)  # the part of `text` that each token completed
    tree: Tree | None = None  # the batch's trees that were verified
    tree_index: int = 0  # which of them is this prompt's


class Sequence:
    """The tokens of one prompt and its answer, and the rules that end it.

    After prefill, the target's cache holds all of its tokens but the last, which is the root of the next draft.
    """

    def __init__(self, index: int, prompt: list[int], settings: DecodeConfig, seed: int, target: Target) -> None:
        if not prompt:
            raise UserError("the prompt is empty")
        if len(prompt) >= target.max_positions:
            raise UserError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in the target's context of "
                f"{target.max_positions}"
            )
        if min(prompt) < 0 or max(prompt) >= target.vocab_size:
            raise UserError(f"the prompt has token ids outside the target's vocabulary of {target.vocab_size}")
        self.index = index
        self.settings = settings
        self.seed = seed
        self.tokens = list(prompt)
        self.max_length = min(len(prompt) + settings.max_new_tokens, target.max_positions)
        self.end_tokens = target.end_tokens
        self.generation = Generation(list(prompt))
        self.extent = Extent(0, 0)  # its cache slots, from when it is admitted
        self.num_cached = 0  # tokens in the target's cache
        self.features: list[Tensor] = []  # of those tokens, each part [n, taps * H], where the batch keeps them
        self._text = TextStream(target.chat, prompt, settings.stop)

    @property
    def in_prefill(self) -> bool:
        return not self.generation.token_ids

    @property
    def num_uncached(self) -> int:
        return len(self.tokens) - self.num_cached

    @property
    def tokens_left(self) -> int:
        """How many more tokens its answer may have."""
        return self.max_length - len(self.tokens)

    def emit(self, tokens: list[int], sources: list[int], drafted: int | None = None) -> Update:
        """Append tokens up to the first that ends the sequence. `drafted` is None for the token that prefill gives."""
        context = len(self.tokens)
        pieces = []
        for token in tokens:
            pieces.append(self._append(token))
            if self.generation.finish_reason:
                break
        tokens = self.tokens[context:]
        sources = [*sources[: len(tokens) - 1], TARGET]
        text = "".join(pieces)

        self.generation.token_ids += tokens
        self.generation.text += text
        if drafted is not None:
            self.generation.rounds.append(Round(context, drafted, sources.count(HEAD), sources.count(LOOKUP)))
        return Update(self.index, tokens, [SOURCE_NAMES[source] for source in sources], text, self.generation, pieces)

    def _append(self, token: int) -> str:
        """Returns the text that the token completes."""
        self.tokens.append(token)
        text = self._text.add(token)
        is_end = token in self.end_tokens
        if is_end or self._text.stopped or not self.tokens_left:
            text += self._text.flush()  # which may complete a stop string too
            if self._text.stopped:
                self.generation.finish_reason = "stop"
            else:
                self.generation.finish_reason = "end" if is_end else "length"
        return text
