"""A conversation that grows turn by turn, as token ids."""

from collections.abc import Iterable
from itertools import pairwise

from eagle.target.chat import Chat
from eagle.target.messages import Message, Tools, check_depth
from eagle.target.turn import Turn


class Transcript:
    """Gives the ids of `Chat.prompt_ids` for each turn, without tokenising the earlier turns again.

    `left_out` names what the chat template has dropped from the prompts and answers that were asked for.
    """

    def __init__(self, chat: Chat, tools: Tools = None) -> None:
        check_depth([tools])
        self.chat = chat
        self.left_out: set[str] = set()
        self._tools = chat.markers.escape(tools)
        self._history: list[Message] = []
        self._turn: Turn | None = None
        self._known_text = ""  # of the latest text, up to its last end token
        self._known_ids: list[int] = []

    def extend(self, messages: Iterable[Message]) -> None:
        self._history = self._history + [self._escape(message) for message in messages]
        self._turn = None

    def prompt_ids(self) -> list[int]:
        """What the target is given when it is asked for the next answer."""
        return self._encode(self._next_turn().prompt)

    def check_prompt(self) -> None:
        """Add to `left_out` what the next prompt does not show."""
        turn = self._next_turn()
        turn.check_prompt()
        self.left_out |= turn.left_out

    def answer_ids(self, answer: Message) -> list[int]:
        """The tokens that the target would write after `prompt_ids()` to give this answer, end token included."""
        turn = self._next_turn()
        text = turn.written(self._escape(answer))
        self.left_out |= turn.left_out
        prompt = self.prompt_ids()
        whole = self._encode(turn.prompt + text)
        if whole[: len(prompt)] == prompt:
            return self._up_to_end(whole[len(prompt) :])
        # A token spans the boundary, but the target cannot take back any of its prompt.
        return self._up_to_end(self._encode_continuation(text))

    def _escape(self, message: Message) -> Message:
        check_depth([message])
        return self.chat.markers.escape_message(message)

    def _next_turn(self) -> Turn:
        if self._turn is None:
            self._turn = Turn(self.chat.template, self._history, self._tools)
        return self._turn

    def _encode(self, text: str) -> list[int]:
        """`Chat.encode`. No token spans an end token, so the ids before one hold for any text that starts alike."""
        if not self.chat.templated:
            return self.chat.encode(text)
        if not text.startswith(self._known_text):
            self._known_text, self._known_ids = "", []
        # The end token is read again, since it may strip whitespace or decide on a prefix space after it.
        reread = self.chat.tokenizer.convert_ids_to_tokens(self._known_ids[-1]) if self._known_ids else ""
        new_text = reread + text[len(self._known_text) :]
        new_ids = self.chat.encode(new_text)
        if self._known_ids and new_ids[:1] != self._known_ids[-1:]:
            return self.chat.encode(text)
        ids = self._known_ids[:-1] + new_ids

        ends = [index for index, token in enumerate(new_ids) if token in self.chat.end_tokens]
        if ends and self.chat.markers.is_marker(new_ids[ends[-1]]):
            end_token = new_ids[ends[-1]]
            spelling = self.chat.tokenizer.convert_ids_to_tokens(end_token)
            if new_text.count(spelling) == new_ids.count(end_token):
                self._known_text = text[: text.rindex(spelling) + len(spelling)]
                self._known_ids = self._known_ids[:-1] + new_ids[: ends[-1] + 1]
        return ids

    def _encode_continuation(self, text: str) -> list[int]:
        """Tokenise text as the middle of a string: SentencePiece would add a space to the start of one."""
        for anchor in ("\n", "0", "."):
            before = self.chat.encode(anchor, start=False)
            ids = self.chat.encode(anchor + text, start=False)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self.chat.encode(text, start=False)

    def _up_to_end(self, tokens: list[int]) -> list[int]:
        """The target stops at the end token of its turn. A template may add a newline, or a second end token."""
        ends = [index for index, token in enumerate(tokens) if token in self.chat.end_tokens]
        if not ends:
            return tokens
        stop = ends[-1]
        for later, earlier in pairwise(reversed(ends)):
            if self.chat.decode(tokens[earlier:later]).strip():
                break
            stop = earlier
        return tokens[: stop + 1]
