"""The turns of a conversation as token ids, with the answers that its row gives or with the target's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from eagle.data.conversations import Conversation
from eagle.data.omissions import Omissions, row_counts
from eagle.decoding import Generation
from eagle.decoding.seeds import derive_seed
from eagle.errors import UserError
from eagle.target.chat import Chat
from eagle.target.messages import Message
from eagle.target.transcript import Transcript

# (prompts as token ids, a seed for each) -> their generations
Generate = Callable[[list[list[int]], list[int]], list[Generation]]

NO_ANSWER = "it has no answer to keep; data.answers=rewrite lets the target write one"


@dataclass
class Answers:
    """A conversation's turns. They stop early at one that has an `error`, or whose prompt leaves no room."""

    turns: list[Generation] = field(default_factory=list)
    left_out: set[str] = field(default_factory=set)  # by the chat template


class _Progress:
    """One conversation on its way through its turns."""

    def __init__(self, conversation: Conversation, chat: Chat, max_length: float) -> None:
        self.answers = Answers()
        self._messages = conversation.messages
        self._max_length = max_length
        self._position = 0  # of the first message that is not in the transcript
        self._stopped = False
        try:
            self._transcript = Transcript(chat, conversation.tools)
            self.answers.left_out = self._transcript.left_out
        except ValueError as error:
            self._fail(error)

    def ask(self, keep: bool) -> list[int] | None:
        """Take the next turn. Returns its prompt if the target must answer it, which `record` then follows.

        The given answer is used with `keep`, and always for a tool call, since the result that follows belongs to it.
        """
        slot = self._next_slot()
        assert slot is not None
        given = self._messages[slot]
        try:
            self._transcript.extend(self._messages[self._position : slot])
            self._position = slot + 1
            prompt = self._transcript.prompt_ids()
            if len(prompt) >= self._max_length:
                self.answers.turns.append(Generation(prompt))
                self._stopped = True
                return None
            if keep and given["content"] is None:
                raise UserError(NO_ANSWER)
            self._transcript.check_prompt()
            if not keep and not given.get("tool_calls"):
                return prompt
            self._add(Generation(prompt, self._transcript.answer_ids(given)), given)
        except ValueError as error:
            self._fail(error)
        return None

    def record(self, generation: Generation) -> None:
        self._add(generation, {"role": "assistant", "content": generation.text})
        self._stopped = generation.error is not None

    @property
    def done(self) -> bool:
        return self._stopped or self._next_slot() is None

    def _next_slot(self) -> int | None:
        later = range(self._position, len(self._messages))
        return next((index for index in later if self._messages[index]["role"] == "assistant"), None)

    def _add(self, generation: Generation, message: Message) -> None:
        self.answers.turns.append(generation)
        self._transcript.extend([message])

    def _fail(self, error: ValueError) -> None:
        self.answers.turns.append(Generation([], finish_reason="error", error=str(error)))
        self._stopped = True


def given_answers(conversation: Conversation, chat: Chat, max_length: float = math.inf) -> Answers:
    """Each answer that the row gives, as if the target had written it."""
    if conversation.plain:
        tokens = chat.encode_plain(conversation.messages[0]["content"])
        return Answers([Generation(tokens[:1], tokens[1:])])
    progress = _Progress(conversation, chat, max_length)
    while not progress.done:
        progress.ask(keep=True)
    return progress.answers


def target_answers(
    conversations: Sequence[Conversation], chat: Chat, generate: Generate, seed: int, max_length: float = math.inf
) -> list[Answers]:
    """Every answer but a tool call is replaced by the target's before the next turn is asked."""
    progresses = [_Progress(conversation, chat, max_length) for conversation in conversations]
    turn = 0
    while live := [index for index, progress in enumerate(progresses) if not progress.done]:
        prompts = {}
        for index in live:
            prompt = progresses[index].ask(keep=False)
            if prompt is not None:
                prompts[index] = prompt
        seeds = [derive_seed(seed, index, turn) for index in prompts]
        generations = generate(list(prompts.values()), seeds)
        for index, generation in zip(prompts, generations, strict=True):
            progresses[index].record(generation)
        turn += 1
    return [progress.answers for progress in progresses]


def answer(conversations: Sequence[Conversation], chat: Chat, generate: Generate, seed: int) -> list[list[Generation]]:
    """The turns of `target_answers`, with a warning for what the template left out and for turns never asked."""
    found = target_answers(conversations, chat, generate, seed)
    omissions = Omissions()
    for conversation, answers in zip(conversations, found, strict=True):
        omissions.add(conversation.origin, row_counts(answers.left_out))
        unasked = count_turns(conversation) - len(answers.turns)
        if unasked:
            omissions.add(conversation.origin, {"turn(s) were not asked, since an earlier one failed": unasked})
    omissions.warn()
    return [answers.turns for answers in found]


def count_turns(conversation: Conversation) -> int:
    return sum(message["role"] == "assistant" for message in conversation.messages)
