"""Chat in the terminal, with each token in the colour of whoever proposed it."""

import logging
import re
import time
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from eagle.console import console as status_console
from eagle.console import literal_console
from eagle.decoding import Generation, Update
from eagle.decoding.prefixes import PrefixCache
from eagle.engine import Engine
from eagle.errors import UserError
from eagle.target.chat import Message

log = logging.getLogger(__name__)

STYLES = {"head": "green", "lookup": "cyan", "target": ""}
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these
DRAW_SECONDS = 0.05


class ChatSession:
    """One conversation. It keeps the history, and what the target has computed for it."""

    def __init__(self, engine: Engine, system: str | None = None, seed: int = 0) -> None:
        self.engine = engine
        self.seed = seed
        self.console = literal_console()
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._prefixes = PrefixCache(0)  # keeps only the latest entry

    def loop(self) -> None:
        """Answer what the user types, until they leave."""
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
                    except UserError as error:
                        log.warning("%s", error)
                    except KeyboardInterrupt:
                        self.console.print("Stopped.", style="dim")
        self.console.print()

    def say(self, text: str) -> None:
        """Stream the answer. What there is of it stays in the history, even if it is interrupted."""
        if not text.strip():
            raise UserError("the prompt is empty")
        question = {"role": "user", "content": text}
        updates = self.engine.stream(self._prompt(question), seed=self.seed, prefixes=self._prefixes)
        self.seed += 1
        start = time.perf_counter()
        generation = Generation([])
        try:
            with _AnswerView(self.console, start) as view:
                for update in updates:
                    generation = update.generation
                    view.add(update)
        finally:
            if generation.token_ids:
                self._turns += [question, {"role": "assistant", "content": generation.text}]
                status_console.print(_status(generation, start))

    def _prompt(self, question: Message) -> list[int]:
        """The token ids of the conversation. Its oldest exchanges are forgotten if the answer would lack room."""
        alone = self.engine.encode([*self._system, question])
        if len(alone) >= self.engine.target.max_positions or not self._fits_cache(alone):
            return alone  # which the engine refuses, and the history is kept

        forgotten = 0
        tokens = self.engine.encode([*self._system, *self._turns, question])
        while self._turns and not (self._fits_context(tokens) and self._fits_cache(tokens)):
            self._turns = self._turns[2:]
            forgotten += 1
            full = "KV cache (decode.cache_gib)" if self._fits_context(tokens) else "context"
            tokens = self.engine.encode([*self._system, *self._turns, question])
        if forgotten:
            log.warning("The %s is full, so the oldest %d of the exchanges are forgotten", full, forgotten)
        return tokens

    def _fits_context(self, prompt: list[int]) -> bool:
        """Whether the context has room for the answer too, or at least half of it is left."""
        limit = self.engine.target.max_positions
        return len(prompt) + min(self.engine.settings.max_new_tokens, limit // 2) <= limit

    def _fits_cache(self, prompt: list[int]) -> bool:
        """Whether the cache's budget holds the prompt and the longest answer."""
        settings = self.engine.settings
        budget = self.engine.planner.plan(settings).budget
        max_length = min(len(prompt) + settings.max_new_tokens, self.engine.target.max_positions)
        return budget.slots_for(max_length) <= budget.slots


class _AnswerView:
    """Shows an answer as it grows: in colour and with live figures on a terminal, and elsewhere as bare text."""

    def __init__(self, console: Console, start: float) -> None:
        self._console = console
        self._start = start
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._line = Text()  # what has not been printed for good yet
        self._last_drawn = 0.0

    def __enter__(self) -> "_AnswerView":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._console.print(self._line)

    def add(self, update: Update) -> None:
        if not self._console.is_terminal:
            print(update.text, end="", flush=True)
            return
        for piece, source in zip(update.pieces, update.sources, strict=True):
            self._line.append(CONTROLS.sub("\ufffd", piece), STYLES[source])
        if time.perf_counter() - self._last_drawn > DRAW_SECONDS:
            self._draw(update.generation)

    def _draw(self, generation: Generation) -> None:
        # Finished lines leave the live area, which must not outgrow the screen.
        *finished, self._line = self._line.split(allow_blank=True)
        self._live.update(Group(self._line, _status(generation, self._start)), refresh=not finished)
        for line in finished:
            self._console.print(line)
        self._last_drawn = time.perf_counter()


def _status(generation: Generation, start: float) -> Text:
    """The line of figures under an answer."""
    tokens = len(generation.token_ids)
    rate = tokens / (time.perf_counter() - start)
    status = f"{tokens} tokens, {rate:.0f} tokens/s, acceptance length {generation.acceptance_length:.2f}"
    if generation.finish_reason == "length":
        status += ", cut at the length limit"
    return Text(status, "dim")
