"""Signals that ask a run to stop are held until its step has ended and been saved."""

import signal
import threading
from typing import Any

# Ctrl-C, a scheduler's stop, and the warnings of a time limit that Slurm and submitit send.
NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class HeldSignals:
    """A context in which those signals are only noted. A second Ctrl-C stops at once.

    A signal for which the program has a handler of its own is left alone, unless `take_over` is set.
    """

    def __init__(self, take_over: bool) -> None:
        self._take_over = take_over
        self.pending: list[int] = []
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "HeldSignals":
        if threading.current_thread() is threading.main_thread():
            numbers = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
            for number in numbers:
                is_default = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
                if is_default or self._take_over:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def deliver(self) -> bool:
        """Hand each pending signal to the handler that the program had for it. Returns whether the run must stop.

        That handler decides what follows: submitit's ignores SIGTERM, and on SIGUSR2 requeues the job and exits.
        A signal without a handler stops the run.
        """
        stop = False
        while self.pending:
            number = self.pending.pop(0)
            handler = self._previous[number]
            if number != signal.SIGINT and callable(handler):
                handler(number, None)
            else:
                stop = True
        return stop

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.pending:
            raise KeyboardInterrupt
        self.pending.append(number)
