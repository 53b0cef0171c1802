"""Chat in the terminal, with each token in the colour of whoever proposed it."""

import logging
import re
import time
from contextlib import suppress

from rich.console import Group
from rich.live import Live
from rich.text import Text

from eagle.console import console as status_console
from eagle.console import literal_console
from eagle.decoding import Generation
from eagle.decoding.prefixes import PrefixCache
from eagle.engine import Engine
from eagle.errors import UserError
from eagle.target.chat import Message

log = logging.getLogger(__name__)

STYLES = {"head": "green", "lookup": "cyan", "target": ""}
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these
DRAW_SECONDS = 0.05


class ChatSession:
    def __init__(self, engine: Engine, system: str | None = None, seed: int = 0) -> None:
        self.engine, self.seed = engine, seed
        self.console = literal_console()
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._prefixes = PrefixCache(0)  # keeps the latest alone

    def loop(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
        legend = Text.assemble(("Accepted draft tokens", STYLES["head"]), " are in colour. ")
        self.console.print(legend + "/reset starts again, Ctrl-C stops an answer, /exit or Ctrl-D leaves.")
        with suppress(EOFError, KeyboardInterrupt):
            while (line := input("\n> ").strip()) not in ("/exit", "/quit"):
                if line == "/reset":
                    self._turns.clear()
                elif line:
                    try:
                        self.say(line)
                    except ValueError as error:
                        log.warning("%s", error)
                    except KeyboardInterrupt:
                        self.console.print("Stopped.", style="dim")
        self.console.print()

    def say(self, text: str) -> None:
        """Stream the answer. What there is of it stays in the history, even if it is interrupted."""
        if not text.strip():
            raise UserError("the prompt is empty")
        asked = {"role": "user", "content": text}
        updates = self.engine.stream(self._fit(asked), seed=self.seed, prefixes=self._prefixes)
        self.seed += 1
        start, drawn, line = time.perf_counter(), 0.0, Text()
        generation = Generation([])
        live = Live(console=self.console, auto_refresh=False, transient=True, redirect_stdout=False)
        try:
            if self.console.is_terminal:
                live.start()
            for update in updates:
                generation = update.generation
                if not self.console.is_terminal:
                    print(update.text, end="", flush=True)
                    continue
                for piece, source in zip(update.pieces, update.sources, strict=True):
                    line.append(CONTROLS.sub("\ufffd", piece), STYLES[source])
                if time.perf_counter() - drawn > DRAW_SECONDS:
                    # Finished lines leave the live area, which must not outgrow the screen.
                    *done, line = line.split(allow_blank=True)
                    live.update(Group(line, _status(generation, start)), refresh=not done)
                    for finished in done:
                        self.console.print(finished)
                    drawn = time.perf_counter()
        finally:
            live.stop()
            self.console.print(line)
            if generation.token_ids:
                self._turns += [asked, {"role": "assistant", "content": generation.text}]
                status_console.print(_status(generation, start))

    def _fit(self, asked: Message) -> list[int]:
        """The prompt, without the oldest turns where the answer would lack room."""
        limit = self.engine.target.max_positions
        room, dropped = min(self.engine.settings.max_new_tokens, limit // 2), 0
        if len(alone := self.engine.encode([*self._system, asked])) >= limit:
            return alone  # which the engine refuses, and the history is kept
        while len(tokens := self.engine.encode([*self._system, *self._turns, asked])) + room > limit and self._turns:
            self._turns, dropped = self._turns[2:], dropped + 1
        if dropped:
            log.warning("The context is full, so the oldest %d of the exchanges are forgotten", dropped)
        return tokens


def _status(generation: Generation, start: float) -> Text:
    tokens, cut = len(generation.token_ids), ", cut at the length limit" * (generation.finish_reason == "length")
    rate = tokens / (time.perf_counter() - start)
    return Text(
        f"{tokens} tokens, {rate:.0f} tokens/s, acceptance length {generation.acceptance_length:.2f}{cut}", "dim"
    )
