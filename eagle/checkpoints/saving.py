"""Writes a head to a folder. docs/checkpoints.md has the format."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from eagle.files import atomic, write_json
from eagle.methods import Head, method_of
from eagle.methods.tensors import with_vocabulary_maps
from eagle.methods.vocabulary import encode_tokens
from eagle.target import Target

VERSION = 1


def save_head(head: Head, target: Target, folder: str | Path, **notes: Any) -> None:
    """`notes`, such as the recipe and the measured acceptance, go into the config."""
    arch = head.arch
    head_type, layout = method_of(arch.kind)
    record = {
        "format_version": VERSION,
        "kind": arch.kind,
        "own_embedding": arch.own_embedding,
        "own_output": arch.own_output,
        **target.record(),
        "template_args": target.chat.template_args,
        "trained_length": head.trained_length,
    }
    if head.frequent_tokens is not None:
        record["frequent_tokens"] = encode_tokens(head.frequent_tokens)
    if not head_type.__module__.startswith("eagle."):
        record["plugin"] = head_type.__module__  # only ever used to name it when it is missing
    config = layout.write_config(arch, target.stored_dtype) | {"drafthead": record | notes}
    write_checkpoint(Path(folder), config, layout.on_disk(with_vocabulary_maps(head.state_dict(), arch), arch))


def write_checkpoint(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    separate = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}  # tied ones too
    with atomic(folder / "model.safetensors") as scratch:
        save_file(separate, scratch, {"format": "pt"})
    write_json(folder / "config.json", config)
