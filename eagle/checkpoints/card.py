"""The model card of an exported head."""

import json
from pathlib import Path
from typing import Any

from eagle.methods import Architecture


def model_card(
    title: str, arch: Architecture, target: str, record: dict[str, Any], metrics: dict[str, Any] | None, command: str
) -> str:
    """`record` is what the head's config notes of its training, and `command` serves the head."""
    # The hub accepts only its own ids as a base model.
    base_model = [] if Path(target).exists() else [f"base_model: {json.dumps(target)}"]
    recipe = [f"- {key}: {value}" for key, value in record.get("recipe", {}).items()]
    layers = f" {arch.layers} layer(s) and" if hasattr(arch, "layers") else ""
    sections = [
        ["---", *base_model, f"tags: [speculative-decoding, {arch.kind}]", "---"],
        [f"# {title} head for {target}"],
        [
            f"A draft head of width {arch.hidden_size} with{layers} a draft vocabulary of {arch.draft_vocab_size:,}. "
            f"It reads the target's hidden states {list(arch.taps)}."
        ],
        ["## Recipe"],
        [*recipe, *_origins(record)] or ["Not recorded: the head was not trained with drafthead."],
        ["## Acceptance length"],
        _measurements(record, metrics) or ["Not measured."],
        ["## Serving"],
        ["From the folder that holds this one:"],
        ["```sh", command, "```"],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _origins(record: dict[str, Any]) -> list[str]:
    """The head that this one started from, then the one that that started from, and so on."""
    lines = []
    origin = record.get("started_from")
    while origin:
        line = f"- started from: the checkpoint {origin['checkpoint']}"
        if recipe := origin["recipe"]:
            line += f", trained for {recipe['steps']:,} steps on {recipe['tokens']:,} tokens"
        lines.append(line)
        origin = origin["started_from"]
    return lines


def _measurements(record: dict[str, Any], metrics: dict[str, Any] | None) -> list[str]:
    lines = []
    heldout = record.get("heldout", {})
    if heldout.get("acceptance_length"):
        lines.append(
            f"- {heldout['acceptance_length']:.2f} on answers held out from its training data "
            f"(greedy, chain of {heldout['depth']})"
        )
    if metrics is not None:
        decode = metrics["decode"]
        prompts = Path(metrics["prompts"]["path"] or "the built-in prompts").name
        settings = [
            decode["mode"],
            f"depth {decode['depth'] or 'default'}",
            f"temperature {decode['temperature']:g}",
            f"lookup {'on' if decode['lookup'] else 'off'}",
            *(f"with the drafter {name}" for name in decode.get("drafters", [])),
        ]
        speed = f", {metrics['speedup']:.2f}x plain decoding on {metrics['hardware']}" if metrics["speedup"] else ""
        lines.append(f"- {metrics['acceptance_length']:.2f} on {prompts} ({', '.join(settings)}){speed}")
    return lines
