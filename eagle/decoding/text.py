"""Tokens to text as they arrive."""

from collections.abc import Sequence

from eagle.target.chat import Chat

CONTEXT_TOKENS = 4  # of the prompt, which decide whether the first new token starts with a space
LONGEST_CHARACTER = 16  # tokens; after that many, a broken character is taken to stay broken


class TextStream:
    """Releases text once it is final: whole characters only, and nothing that may begin a stop string."""

    def __init__(self, chat: Chat, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._chat = chat
        self._stops = stops
        self._held_text = ""
        # A token's text depends on the tokens before it, so a few of those are decoded again with it.
        self._context = list(prompt[-CONTEXT_TOKENS:])
        self._new_tokens: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that is final with this token."""
        self._new_tokens.append(token)
        text = self._decode()
        ends_within_character = text.endswith("\ufffd") and len(self._new_tokens) < LONGEST_CHARACTER
        if ends_within_character and not any(stop in self._held_text + text for stop in self._stops):
            return ""
        if text and not ends_within_character:
            self._context = self._new_tokens
        self._new_tokens = []
        return self._release(text, is_last=False)

    def flush(self) -> str:
        """Returns what was still held back, at the end of the answer."""
        return "" if self.stopped else self._release(self._decode(), is_last=True)

    def _decode(self) -> str:
        known = self._chat.decode(self._context)
        return self._chat.decode(self._context + self._new_tokens)[len(known) :]

    def _release(self, new_text: str, is_last: bool) -> str:
        text = self._held_text + new_text
        if stop_starts := [text.find(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(stop_starts)]
        end = len(text) if is_last else len(text) - self._begun_stop_length(text)
        self._held_text = text[end:]
        return text[:end]

    def _begun_stop_length(self, text: str) -> int:
        """The length of the longest start of a stop string that `text` ends with."""
        lengths = (n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return max(lengths, default=0)
