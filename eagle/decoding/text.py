"""Tokens to text as they arrive."""

from collections.abc import Sequence

from eagle.target.chat import Chat


class TextStream:
    """Releases text once it is final: whole characters only, and nothing that may begin a stop string."""

    def __init__(self, chat: Chat, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._chat, self._stops, self._held = chat, stops, ""
        # A token's text depends on those before it (leading spaces), so a few are decoded again with it.
        self._context, self._new = list(prompt[-4:]), list[int]()

    def add(self, token: int) -> str:
        self._new.append(token)
        text = self._decode()
        if text.endswith("\ufffd") and len(self._new) < 16:  # part of a character
            if not any(stop in self._held + text for stop in self._stops):
                return ""
        elif text:
            self._context = self._new
        self._new = []
        return self._release(text, final=False)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._decode(), final=True)

    def _decode(self) -> str:
        return self._chat.decode(self._context + self._new)[len(self._chat.decode(self._context)) :]

    def _release(self, text: str, final: bool) -> str:
        text, hold = self._held + text, 0
        if found := [text.find(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        if not final:
            starts = (n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
            hold = max(starts, default=0)
        self._held = text[len(text) - hold :]
        return text[: len(text) - hold]
