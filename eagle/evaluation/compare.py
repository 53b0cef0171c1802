"""Decodes prompts with the head and without it, and records what each took."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from eagle.backends.hardware import hardware
from eagle.config import PromptsConfig
from eagle.console import progress
from eagle.data.answers import answer
from eagle.decoding import Generation, acceptance_length
from eagle.decoding.prefixes import common_length
from eagle.engine import Engine
from eagle.errors import UserError
from eagle.evaluation.benchmark import Benchmark, Turn
from eagle.evaluation.cost_model import Timing, time_rounds
from eagle.evaluation.metrics import acceptance_metrics, interval, ratio_interval
from eagle.evaluation.prompts import Prompts
from eagle.evaluation.provenance import commit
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
    """Return the metrics with `notes`, and leave them in `out` with the generations. See docs/evaluation.md."""
    if not isinstance(prompts, Prompts):
        prompts = Prompts.read(prompts or PromptsConfig())
    if out is None:
        metrics, _ = _measure(engine, prompts, seed, plain, transformers, notes)
        return metrics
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
    """The contents of metrics.json, and the lines of generations.jsonl."""
    log.info("%s", prompts.reading)
    benchmark = Benchmark(engine, plain, transformers)
    answers = _decode(benchmark, prompts, seed)

    lines: list[dict[str, Any]] = []
    categories: dict[str, list[Turn]] = {}
    for conversation, generations in zip(prompts.conversations, answers, strict=True):
        for number, generation in enumerate(generations, 1):
            turn = benchmark.turns.get(id(generation))
            if turn:
                categories.setdefault(conversation.category or "all", []).append(turn)
            if turn or generation.error:  # otherwise a tool call, kept as given
                line = {"origin": conversation.origin, "turn": number, "category": conversation.category}
                lines.append(line | _line(generation, turn, engine.target))

    turns = list(benchmark.turns.values())
    skipped = [f"{origin}: {reason}" for origin, reason in prompts.rejects.rows]
    skipped += [f"{line['origin']}: {line['error']}" for line in lines if line["error"]]
    if not turns:
        raise UserError(f"no prompt could be decoded: {skipped[-1] if skipped else 'all are tool calls'}")

    divergences = [line["divergence"] | {"origin": line["origin"]} for line in lines if line["divergence"]]
    matches_transformers = None
    if transformers and not engine.settings.temperature:
        matches_transformers = all(turn.token_ids["head"] == turn.token_ids["transformers"] for turn in turns)

    metrics = acceptance_metrics([turn.generation for turn in turns], engine.fixed_depth())
    metrics |= _speeds(turns)
    metrics |= _costs(benchmark, metrics["acceptance_length"])
    metrics |= {
        "seconds": dict(benchmark.phases),
        "matches_plain": not divergences if plain else None,
        "divergences": len(divergences) if plain else None,
        "first_divergence": divergences[0] if divergences else None,
        "matches_transformers": matches_transformers,
        "by_category": {name: _category(members) for name, members in categories.items()},
        "skipped": skipped,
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


def _decode(benchmark: Benchmark, prompts: Prompts, seed: int) -> list[list[Generation]]:
    """Each conversation's answers, turn by turn, under a progress bar."""
    benchmark.warm_up()
    messages = [message for conversation in prompts.conversations for message in conversation.messages]
    total = sum(message["role"] == "assistant" for message in messages)
    with progress("Decoding") as report:
        benchmark.report = lambda: report(len(benchmark.turns) / total, f"{len(benchmark.turns)} of {total} answers")
        return answer(prompts.conversations, benchmark.engine.target.chat, benchmark, seed)


def _describe_head(engine: Engine) -> dict[str, Any] | None:
    if engine.head is None or engine.prepared_head is None:
        return None
    return describe_head(engine.head) | {
        "weights": engine.head_digest,
        "tuning": engine.prepared_head.backend.describe(),
        "draft_vocab_size": len(engine.prepared_head.vocabulary),
    }


def _line(generation: Generation, turn: Turn | None, target: Target) -> dict[str, Any]:
    """What generations.jsonl says of one answer. `turn` is None for a prompt that could not be decoded."""
    return {
        "prompt_ids": generation.prompt_ids,
        "token_ids": generation.token_ids,
        "text": generation.text,
        "finish_reason": generation.finish_reason,
        "error": generation.error,
        "acceptance_length": generation.acceptance_length,
        "rounds": len(generation.rounds),
        "divergence": _divergence(turn, target) if turn and "plain" in turn.token_ids else None,
    }


def _speeds(turns: Sequence[Turn]) -> dict[str, Any]:
    """New tokens over wall-clock time, prefill included. A baseline that did not run has None."""
    rates = {}
    for way in turns[0].seconds:
        tokens = sum(len(turn.token_ids[way]) for turn in turns)
        rates[way] = tokens / sum(turn.seconds[way] for turn in turns)
    speedups = {way: rates["head"] / rate for way, rate in rates.items()}
    return {
        "answers": len(turns),
        "tokens": sum(len(turn.generation.token_ids) for turn in turns),
        "tokens_per_second": rates["head"],
        "plain_tokens_per_second": rates.get("plain"),
        "speedup": speedups.get("plain"),
        "transformers_tokens_per_second": rates.get("transformers"),
        "speedup_over_transformers": speedups.get("transformers"),
    }


def _costs(benchmark: Benchmark, acceptance: float) -> dict[str, Any]:
    """The speed-up's interval, a draft's time, and the speed-up that the cost model predicts at this acceptance."""
    turns = list(benchmark.turns.values())
    costs: dict[str, Any] = dict.fromkeys(("speedup_interval", "draft_ms", "timing", "predicted_speedup"))
    if benchmark.rounds and "graph" not in benchmark.phases:
        costs["draft_ms"] = 1000 * benchmark.phases["draft"] / benchmark.rounds
    if "plain" not in benchmark.baselines:
        return costs

    if benchmark.engine.settings.batch_size == 1:  # in a batch, an answer has no time of its own
        costs["speedup_interval"] = _speedup_interval(turns)
    if timing := _time_typical_round(benchmark):
        prefill_share = benchmark.phases["prefill"] / sum(turn.seconds["plain"] for turn in turns)
        costs["timing"] = asdict(timing)
        costs["predicted_speedup"] = timing.speedup(acceptance, min(prefill_share, 1))
    return costs


def _speedup_interval(turns: Sequence[Turn]) -> list[float] | None:
    """A 95% interval. A plain answer that has another length counts as if it had the head's."""
    pairs = []
    for turn in turns:
        plain_seconds_per_token = turn.seconds["plain"] / len(turn.token_ids["plain"])
        pairs.append((plain_seconds_per_token * len(turn.token_ids["head"]), turn.seconds["head"]))
    return ratio_interval(pairs)


def _time_typical_round(benchmark: Benchmark) -> Timing | None:
    """A separate timing at the run's mean context and batch size. None unless the draft always has one shape."""
    engine = benchmark.engine
    depth = engine.fixed_depth()
    if not depth or engine.settings.lookup or engine.settings.drafters:
        return None
    contexts = [round_.context for turn in benchmark.turns.values() for round_ in turn.generation.rounds]
    longest_context = engine.target.max_positions - 2 * (depth + 2)
    if not contexts or longest_context <= 0:
        return None
    context = min(sum(contexts) // len(contexts), longest_context)
    # Rounds at the end of a run have fewer sequences than the batch could hold.
    batch_size = max(1, round(len(contexts) / benchmark.rounds))
    try:
        return time_rounds(engine, context, batch_size)
    except UserError as error:  # its answers are longer than the run's may have been, and can outgrow the cache
        log.warning("There is no predicted speed-up, since the cost model's timing cannot run: %s", error)
        return None


def _category(turns: Sequence[Turn]) -> dict[str, Any]:
    """The figures of one category of prompts."""
    generations = [turn.generation for turn in turns]
    length = acceptance_length([round_ for generation in generations for round_ in generation.rounds])
    return {"acceptance_length": length, "acceptance_length_interval": interval(generations)} | _speeds(turns)


@torch.inference_mode()
def _divergence(turn: Turn, target: Target) -> dict[str, Any] | None:
    """Where the output leaves plain decoding's, and how close the two tokens were. 16 bits can flip a near-tie."""
    tokens = turn.token_ids["head"]
    plain_tokens = turn.token_ids["plain"]
    if tokens == plain_tokens:
        return None
    position = common_length(tokens, plain_tokens)
    token = tokens[position]
    plain_token = plain_tokens[position]
    final, _ = target.read(turn.generation.prompt_ids + tokens[:position])
    logits = target.logits(final[None])[0]
    margin = abs(logits[token] - logits[plain_token]).item()
    return {"position": position, "token": token, "plain_token": plain_token, "logit_margin": margin}
