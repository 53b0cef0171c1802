"""Where the time of decoding goes."""

import time

import torch


class PhaseClock:
    """Sums seconds by phase. Given a GPU to wait for, it counts the work that a phase queued towards that phase."""

    def __init__(self, gpu: torch.device | None = None) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(("prefill", "draft", "verify", "commit"), 0.0)
        self._gpu = gpu
        self._phase_start = 0.0

    def start(self) -> None:
        self._phase_start = time.perf_counter()

    def end_phase(self, phase: str) -> float:
        """Returns its seconds. The next phase starts at once."""
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
        now = time.perf_counter()
        seconds = now - self._phase_start
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds
        self._phase_start = now
        return seconds
