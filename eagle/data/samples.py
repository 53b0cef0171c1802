"""This module turns a conversation's turns into training samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.text import Text
from torch import Tensor

from eagle.decoding import Generation
from eagle.errors import UserError
from eagle.target.chat import Chat


@dataclass
class Sample:
    """A sample is one sequence to train on. Its mask supervises the answers, end tokens included, and nothing else."""

    origin: str
    tokens: list[int]
    mask: list[bool]
    features: Tensor | None = None  # [tokens - 1, taps * H]: nothing reads the last token's


def usable_turns(turns: Sequence[Generation], max_length: int) -> list[Generation]:
    """Return the turns before the first that failed or has no room for an answer. Raise UserError if none is left."""
    usable = []
    for turn in turns:
        if turn.error or len(turn.prompt_ids) >= max_length:
            break
        usable.append(turn)
    if not usable:
        too_long = f"its prompt has {len(turns[0].prompt_ids)} tokens, and data.max_length is {max_length}"
        raise UserError(turns[0].error or too_long)
    return usable


def count_losses(turns: Sequence[Generation], total: int, max_length: int) -> dict[str, int]:
    """Count, by reason, what `join_turns` drops or cuts from a conversation of `total` turns."""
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
    if length == max_length:
        return turn.finish_reason == "length"
    return length > max_length


def join_turns(origin: str, turns: Sequence[Generation], max_length: int) -> list[Sample]:
    """Join a conversation's turns into samples of at most `max_length` tokens.

    A turn continues the sample before it if its prompt starts with that sample. If not, as when a template drops
    old reasoning, it starts a new one: every answer is then still trained after exactly the tokens that it would
    be served after.
    """
    samples: list[Sample] = []
    for turn in usable_turns(turns, max_length):
        mask = []
        if samples and _continues(turn, samples[-1]):
            previous = samples.pop()
            mask = previous.mask
        mask += [False] * (len(turn.prompt_ids) - len(mask))
        mask += [True] * len(turn.token_ids)
        tokens = turn.prompt_ids + turn.token_ids
        features = None if turn.features is None else turn.features[: max_length - 1]
        samples.append(Sample(origin, tokens[:max_length], mask[:max_length], features))
    # The first two tokens are never predicted: the head's input is a feature and the token after it.
    samples = [sample for sample in samples if any(sample.mask[2:])]
    if not samples:
        raise UserError("nothing in it is supervised")
    return samples


def _continues(turn: Generation, sample: Sample) -> bool:
    return turn.prompt_ids[: len(sample.tokens)] == sample.tokens


def coloured(sample: Sample, chat: Chat) -> Text:
    """Return the sample's text, with what is supervised in green between ⟦ and ⟧."""
    text = Text()
    pairs = zip(sample.tokens, sample.mask, strict=True)
    for supervised, span in groupby(pairs, key=lambda pair: pair[1]):
        tokens = [token for token, _ in span]
        piece = chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        piece = piece.replace("\x1b", "\\x1b")  # the terminal would obey an escape sequence in the data
        if supervised:
            text.append(f"⟦{piece}⟧", "green")
        else:
            text.append(piece, "dim")
    return text
