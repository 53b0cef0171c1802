"""Token ids with the mask of what is supervised: the answers, end tokens included, and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from rich.text import Text
from torch import Tensor

from eagle.decoding import Generation
from eagle.target.chat import Chat


@dataclass
class Sample:
    origin: str
    tokens: list[int]
    mask: list[bool]
    features: Tensor | None = None  # [tokens - 1, taps * H]: nothing reads the last token's


def usable_turns(turns: Sequence[Generation], max_length: int) -> list[Generation]:
    """The turns before the first that failed or has no room for an answer. Raises ValueError if there are none."""
    usable = list(takewhile(lambda turn: not turn.error and len(turn.prompt_ids) < max_length, turns))
    if not usable:
        too_long = f"its prompt has {len(turns[0].prompt_ids)} tokens, and data.max_length is {max_length}"
        raise ValueError(turns[0].error or too_long)
    return usable


def count_losses(turns: Sequence[Generation], total: int, max_length: int) -> dict[str, int]:
    """Reason -> count, for what `join_turns` drops or cuts from a conversation of `total` turns."""
    usable = usable_turns(turns, max_length)
    losses = {}
    if len(usable) < total:
        error = turns[len(usable)].error
        reason = f"at or after one that failed: {error}" if error else f"past data.max_length={max_length}"
        losses[f"turn(s) were dropped {reason}"] = total - len(usable)
    cut = sum(_is_cut(turn, max_length) for turn in usable)
    if cut:
        losses[f"sample(s) were cut at data.max_length={max_length}"] = cut
    return losses


def _is_cut(turn: Generation, max_length: int) -> bool:
    length = len(turn.prompt_ids) + len(turn.token_ids)
    return length > max_length or (length == max_length and turn.finish_reason == "length")


def join_turns(origin: str, turns: Sequence[Generation], max_length: int) -> list[Sample]:
    """A turn continues the sample before it if its prompt starts with that sample.

    If not, as when a template drops old reasoning, it starts a new one: every answer is then still
    trained after exactly the tokens that it would be served after.
    """
    samples: list[Sample] = []
    for turn in usable_turns(turns, max_length):
        continues = samples and turn.prompt_ids[: len(samples[-1].tokens)] == samples[-1].tokens
        mask = samples.pop().mask if continues else []
        mask += [False] * (len(turn.prompt_ids) - len(mask))
        mask += [True] * len(turn.token_ids)
        tokens = turn.prompt_ids + turn.token_ids
        features = None if turn.features is None else turn.features[: max_length - 1]
        samples.append(Sample(origin, tokens[:max_length], mask[:max_length], features))
    # The first two tokens are never predicted: a row needs a feature and the token after it.
    samples = [sample for sample in samples if any(sample.mask[2:])]
    if not samples:
        raise ValueError("nothing in it is supervised")
    return samples


def coloured(sample: Sample, chat: Chat) -> Text:
    """The sample's text, with what is supervised in green between ⟦ and ⟧."""
    text = Text()
    for supervised, run in groupby(zip(sample.tokens, sample.mask, strict=True), lambda pair: pair[1]):
        piece = chat.tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        piece = piece.replace("\x1b", "\\x1b")
        text.append(f"⟦{piece}⟧" if supervised else piece, "green" if supervised else "dim")
    return text
