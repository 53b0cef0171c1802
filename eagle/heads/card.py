"""The model card of an exported head."""

import json
import shlex
from pathlib import Path
from typing import Any

from eagle.heads.architecture import Architecture


def model_card(
    arch: Architecture, target: str, record: dict[str, Any], metrics: dict[str, Any] | None, command: str
) -> str:
    kind = "EAGLE-1" if arch.kind == "eagle1" else "EAGLE-3"
    # The hub accepts only its own ids as a base model.
    base = [] if Path(target).exists() else [f"base_model: {json.dumps(target)}"]
    recipe = [f"- {key}: {value}" for key, value in record.get("recipe", {}).items()]
    sections = [
        ["---", *base, f"tags: [speculative-decoding, {arch.kind}]", "---"],
        [f"# {kind} head for {target}"],
        [
            f"A draft head of width {arch.hidden_size} with {arch.layers} layer(s) and a draft vocabulary of "
            f"{arch.draft_vocab_size:,}. It reads the target's hidden states {list(arch.taps)}."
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


def serving_instructions(format: str, arch: Architecture, target: str, folder: Path) -> str:
    head, eagle3 = folder.resolve().name, arch.kind == "eagle3"
    method = "eagle3" if eagle3 else "eagle"
    if format == "sglang":
        return (
            f"python -m sglang.launch_server --model-path {shlex.quote(target)} "
            f"--speculative-algorithm {method.upper()} --speculative-draft-model-path {shlex.quote(head)} "
            "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
        )
    if format == "original":  # with the authors' package installed; its import name is also `eagle`
        load = f"EaModel.from_pretrained(base_model_path={target!r}, ea_model_path={head!r}, use_eagle3={eagle3})"
        return shlex.join(["python", "-ic", f"from eagle.model.ea_model import EaModel; model = {load}"])
    config = {"method": method, "model": head, "num_speculative_tokens": 3}
    return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(config)])


def _origins(record: dict[str, Any]) -> list[str]:
    """The head that this one started from, then the one that that started from, and so on."""
    lines = []
    while record := record.get("started_from") or {}:
        recipe = record["recipe"]
        trained = f", trained for {recipe['steps']:,} steps on {recipe['tokens']:,} tokens" if recipe else ""
        lines.append(f"- started from: the checkpoint {record['checkpoint']}{trained}")
    return lines


def _measurements(record: dict[str, Any], metrics: dict[str, Any] | None) -> list[str]:
    lines = []
    if (heldout := record.get("heldout", {})).get("acceptance_length"):
        lines.append(
            f"- {heldout['acceptance_length']:.2f} on answers held out from its training data "
            f"(greedy, chain of {heldout['depth']})"
        )
    if metrics is not None:
        decode, prompts = metrics["decode"], Path(metrics["prompts"]["path"] or "the built-in prompts").name
        speed = f", {metrics['speedup']:.2f}x plain decoding on {metrics['hardware']}" if metrics["speedup"] else ""
        lines.append(
            f"- {metrics['acceptance_length']:.2f} on {prompts} ({decode['mode']}, "
            f"depth {decode['depth'] or 'default'}, temperature {decode['temperature']:g}, "
            f"lookup {'on' if decode['lookup'] else 'off'}){speed}"
        )
    return lines
