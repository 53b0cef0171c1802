"""Decodes prompts with the head and without it, and records what each took."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from eagle.config import PromptsConfig
from eagle.console import progress
from eagle.data.answers import answer
from eagle.decoding import Generation, acceptance_length
from eagle.decoding.prefixes import common_length
from eagle.engine import Engine
from eagle.errors import UserError
from eagle.evaluation.benchmark import Benchmark, Turn
from eagle.evaluation.cost_model import time_rounds
from eagle.evaluation.metrics import acceptance_metrics, interval, ratio_interval
from eagle.evaluation.prompts import Prompts
from eagle.evaluation.provenance import commit, hardware
from eagle.files import write_json, write_lines
from eagle.methods import describe_head
from eagle.outputs import EVALUATION, claim, keep_earlier
from eagle.target import Target

log = logging.getLogger(__name__)


def evaluate(
    engine: Engine,
    prompts: Prompts | PromptsConfig | None = None,
    out: str | Path | None = None,
    seed: int = 0,
    plain: bool = True,
    transformers: bool = False,
    notes: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the metrics with `notes`, and leaves them in `out` with the generations. See docs/evaluation.md."""
    prompts = prompts if isinstance(prompts, Prompts) else Prompts.read(prompts or PromptsConfig())
    if out is None:
        return _measure(engine, prompts, seed, plain, transformers, notes)[0]
    folder = Path(out).expanduser()
    with claim(folder, EVALUATION):
        metrics, generations = _measure(engine, prompts, seed, plain, transformers, notes)
        if earlier := keep_earlier(folder, EVALUATION):
            log.info("The earlier evaluation is now in %s", earlier)
        write_lines(folder / "generations.jsonl", generations)
        write_json(folder / "metrics.json", metrics)
    return metrics


def _measure(
    engine: Engine, prompts: Prompts, seed: int, plain: bool, transformers: bool, notes: dict[str, Any] | None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The metrics, and a line for each turn."""
    log.info("%s", prompts.reading)
    conversations, benchmark = prompts.conversations, Benchmark(engine, plain, transformers)
    benchmark.warm_up()
    total = sum(message["role"] == "assistant" for c in conversations for message in c.messages)
    with progress("Decoding") as report:
        benchmark.report = lambda: report(len(benchmark.turns) / total, f"{len(benchmark.turns)} of {total} answers")
        answers = answer(conversations, engine.target.chat, benchmark, seed)

    lines, categories = list[dict[str, Any]](), dict[str, list[Turn]]()
    for conversation, generations in zip(conversations, answers, strict=True):
        for number, generation in enumerate(generations, 1):
            turn = benchmark.turns.get(id(generation))
            if turn:
                categories.setdefault(conversation.category or "all", []).append(turn)
            if turn or generation.error:  # otherwise a tool call, kept as given
                line = {"origin": conversation.origin, "turn": number, "category": conversation.category}
                lines.append(line | _line(generation, turn, engine.target))
    turns = list(benchmark.turns.values())
    failed = [*prompts.rejects.rows, *((line["origin"], line["error"]) for line in lines if line["error"])]
    if not turns:
        raise UserError(f"no prompt could be decoded: {': '.join(failed[-1]) if failed else 'all are tool calls'}")

    divergences = [line["divergence"] | {"origin": line["origin"]} for line in lines if line["divergence"]]
    same = all(turn.written["head"] == turn.written.get("transformers") for turn in turns)
    metrics = acceptance_metrics([turn.generation for turn in turns], engine.fixed_depth()) | _speeds(turns)
    metrics |= _costs(engine, benchmark, metrics)
    metrics |= {
        "seconds": dict(benchmark.phases),
        "matches_plain": not divergences if plain else None,
        "divergences": len(divergences) if plain else None,
        "first_divergence": next(iter(divergences), None),
        "matches_transformers": same if transformers and not engine.settings.temperature else None,
        "by_category": {name: _category(members) for name, members in categories.items()},
        "skipped": [f"{origin}: {reason}" for origin, reason in failed],
        **engine.target.describe(),
        "hardware": hardware(engine.target.device),
        "head": _describe_head(engine),
        "decode": asdict(engine.settings),
        "prompts": asdict(prompts.settings),
        "template": {"text": engine.target.chat.tokenizer.chat_template, "args": engine.target.chat.template_args},
        "seed": seed,
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "commit": commit(),
        **(notes or {}),
    }
    return metrics, lines


def _describe_head(engine: Engine) -> dict[str, Any] | None:
    if engine.head is None or engine.prepared_head is None:
        return None
    return describe_head(engine.head) | {
        "weights": engine.head_digest,
        "tuning": engine.prepared_head.backend.describe(),
    }


def _line(generation: Generation, turn: Turn | None, target: Target) -> dict[str, Any]:
    keys = ("prompt_ids", "token_ids", "text", "finish_reason", "error", "acceptance_length")
    divergence = _divergence(turn, target) if turn and "plain" in turn.written else None
    return {key: getattr(generation, key) for key in keys} | {
        "rounds": len(generation.rounds),
        "divergence": divergence,
    }


def _speeds(turns: Sequence[Turn]) -> dict[str, Any]:
    """New tokens over wall-clock time, prefill included."""

    def rate(name: str) -> float | None:
        if name not in turns[0].seconds:
            return None
        return sum(len(turn.written[name]) for turn in turns) / sum(turn.seconds[name] for turn in turns)

    head, plain, stock = rate("head"), rate("plain"), rate("transformers")
    return {
        "answers": len(turns),
        "tokens": sum(len(turn.generation.token_ids) for turn in turns),
        "tokens_per_second": head,
        "plain_tokens_per_second": plain,
        "speedup": head and plain and head / plain,
        "transformers_tokens_per_second": stock,
        "speedup_over_transformers": head and stock and head / stock,
    }


def _costs(engine: Engine, benchmark: Benchmark, metrics: dict[str, Any]) -> dict[str, Any]:
    """What a round took; and, for a draft of one shape, the cost model's view from a timing of its own."""
    turns, timing, predicted, bounds = list(benchmark.turns.values()), None, None, None
    contexts = [round_.context for turn in turns for round_ in turn.generation.rounds]
    if metrics["speedup"] and engine.settings.batch_size == 1:  # in a batch, an answer has no time of its own
        rates = [{name: s / len(turn.written[name]) for name, s in turn.seconds.items()} for turn in turns]
        sizes = [len(turn.generation.token_ids) for turn in turns]
        bounds = ratio_interval([(n * rate["plain"], n * rate["head"]) for n, rate in zip(sizes, rates, strict=True)])
    room = engine.target.max_positions - 2 * (engine.fixed_depth() + 2)
    if (
        metrics["speedup"]
        and contexts
        and engine.fixed_depth()
        and room > 0
        and not (engine.settings.lookup or engine.settings.drafters)
    ):
        # Rounds at the end of a run have fewer rows than the batch could hold.
        rows = max(1, round(len(contexts) / benchmark.steps))
        timing = time_rounds(engine, min(sum(contexts) // len(contexts), room), rows)
        prefill = benchmark.phases["prefill"] / sum(turn.seconds["plain"] for turn in turns)
        predicted = timing.speedup(metrics["acceptance_length"], min(prefill, 1))
    return {
        "speedup_interval": bounds,
        "draft_ms": 1000 * benchmark.phases["draft"] / benchmark.steps
        if benchmark.steps and "graph" not in benchmark.phases
        else None,
        "timing": timing and asdict(timing),
        "predicted_speedup": predicted,
    }


def _category(turns: Sequence[Turn]) -> dict[str, Any]:
    generations = [turn.generation for turn in turns]
    length = acceptance_length([round_ for generation in generations for round_ in generation.rounds])
    return {"acceptance_length": length, "acceptance_length_interval": interval(generations)} | _speeds(turns)


@torch.inference_mode()
def _divergence(turn: Turn, target: Target) -> dict[str, Any] | None:
    """Where the output leaves plain decoding's, and how close the two tokens were. 16 bits can flip a near-tie."""
    ours, theirs = turn.written["head"], turn.written["plain"]
    if ours == theirs:
        return None
    at = common_length(ours, theirs)
    final, _ = target.read(turn.generation.prompt_ids + ours[:at])
    logits = target.logits(final[None])[0]
    margin = abs(logits[ours[at]] - logits[theirs[at]]).item()
    return {"position": at, "token": ours[at], "plain_token": theirs[at], "logit_margin": margin}
