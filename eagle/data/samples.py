"""Token ids with the mask of what is supervised: the answers, end tokens included, and nothing else."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from rich.text import Text
from torch import Tensor

from eagle.data.conversations import Conversation
from eagle.decoding import Generation
from eagle.target.chat import Chat


@dataclass
class Sample:
    origin: str
    tokens: list[int]
    mask: list[bool]
    features: Tensor | None = None  # [tokens - 1, taps * H]: nothing reads the last token's


def given_turns(conversation: Conversation, chat: Chat) -> list[Generation]:
    """Each answer that the row gives, as if the target had written it."""
    messages, tools = conversation.messages, conversation.tools
    if conversation.plain:
        tokens = chat.encode(messages[0]["content"])
        return [Generation(tokens[:1], tokens[1:])]
    turns: list[Generation] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if message["content"] is None:
                if turns:
                    break
                raise ValueError("it has no answer to keep; data.answers=rewrite lets the target write one")
            history = messages[:index]
            turns.append(Generation(chat.prompt_ids(history, tools), chat.answer_ids(history, message, tools)))
    return turns


def join_turns(origin: str, turns: Iterable[Generation], max_length: int) -> list[Sample]:
    """A turn continues the sample before it if its prompt starts with that sample.

    If not, as when a template drops old reasoning, it starts a new one: every answer is then still
    trained after exactly the tokens that it would be served after.
    """
    samples: list[Sample] = []
    for turn in turns:
        if len(turn.prompt_ids) >= max_length:
            if samples:
                break
            raise ValueError(f"its prompt has {len(turn.prompt_ids)} tokens, and data.max_length is {max_length}")
        continues = samples and turn.prompt_ids[: len(samples[-1].tokens)] == samples[-1].tokens
        mask = samples.pop().mask if continues else []
        mask = mask + [False] * (len(turn.prompt_ids) - len(mask)) + [True] * len(turn.token_ids)
        features = None if turn.features is None else turn.features[: max_length - 1]
        samples.append(Sample(origin, (turn.prompt_ids + turn.token_ids)[:max_length], mask[:max_length], features))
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
