"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from eagle.decoding import Update


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"drafthead_{name}", meaning, labels, registry=self.registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"drafthead_{name}", meaning, registry=self.registry)

        self.requests = counter("requests", "Requests by how they ended.", "outcome")
        self.running = gauge("running_rows", "Prompts in the batch.")
        self.admitted = gauge("admitted_rows", "Prompts in the batch or the queue.")
        self._prompt = counter("prompt_tokens", "Tokens read.")
        self._written = counter("generated_tokens", "Tokens written.")
        self._rounds = counter("rounds", "Verification rounds, counted for each row.")
        self._drafted = counter("draft_tokens", "Draft tokens verified.")
        self._accepted = counter("accepted_tokens", "Draft tokens accepted.")
        self._length = gauge("acceptance_length", "1 + accepted draft tokens / rounds, since the start.")
        self._first = Histogram("drafthead_first_token_seconds", "Queueing and prefill.", registry=self.registry)
        self._length.set(1)
        self._totals = [0, 0]

    def count(self, update: Update, seconds: float, drafts: bool) -> None:
        """`seconds` have passed since its request. The page's plain rounds do not count towards acceptance."""
        self._written.inc(len(update.token_ids))
        if update.tree is None:
            self._prompt.inc(len(update.generation.prompt_ids))
            self._first.observe(seconds)
        elif drafts:
            round_ = update.generation.rounds[-1]
            self._rounds.inc()
            self._drafted.inc(round_.drafted)
            self._accepted.inc(round_.accepted)
            self._totals = [self._totals[0] + round_.accepted, self._totals[1] + 1]
            self._length.set(1 + self._totals[0] / self._totals[1])
