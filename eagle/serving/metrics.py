"""This module keeps the Prometheus metrics that /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from eagle.decoding import Update


class Metrics:
    """This class holds one server's metrics, in a registry of their own."""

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
        self._prompt_tokens = counter("prompt_tokens", "Tokens read.")
        self._generated_tokens = counter("generated_tokens", "Tokens written.")
        self._rounds = counter("rounds", "Verification rounds, counted for each row.")
        self._draft_tokens = counter("draft_tokens", "Draft tokens verified.")
        self._accepted_tokens = counter("accepted_tokens", "Draft tokens accepted.")
        self._acceptance_length = gauge("acceptance_length", "1 + accepted draft tokens / rounds, since the start.")
        self._acceptance_length.set(1)
        self._first_token_seconds = Histogram(
            "drafthead_first_token_seconds", "Queueing and prefill.", registry=self.registry
        )
        self._total_accepted = 0
        self._total_rounds = 0

    def count(self, update: Update, seconds: float, drafts: bool) -> None:
        """Count one update, which came `seconds` after its request.

        `drafts` is false for the page's plain rounds, which do not count towards acceptance.
        """
        self._generated_tokens.inc(len(update.token_ids))
        if update.tree is None:  # the update comes from prefill
            self._prompt_tokens.inc(len(update.generation.prompt_ids))
            self._first_token_seconds.observe(seconds)
        elif drafts:
            round_ = update.generation.rounds[-1]
            self._rounds.inc()
            self._draft_tokens.inc(round_.drafted)
            self._accepted_tokens.inc(round_.accepted)
            self._total_accepted += round_.accepted
            self._total_rounds += 1
            self._acceptance_length.set(1 + self._total_accepted / self._total_rounds)
