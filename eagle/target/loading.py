"""From a name to a `Target`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from eagle.config import DEFAULT_TARGET, TargetConfig
from eagle.errors import UserError
from eagle.ranks import join_ranks
from eagle.target.chat import Chat
from eagle.target.identity import Identity
from eagle.target.model import Target

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def canonical_name(settings: TargetConfig) -> str:
    """A head remembers this name, and must find its target from any working directory."""
    path = Path(name := settings.name or DEFAULT_TARGET).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def read_config(settings: TargetConfig) -> PreTrainedConfig:
    """The target's config alone, which is enough to check a job before any weights are read."""
    name = canonical_name(settings)
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(f"target.name={name} is not a model folder: it does not exist")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"target.name={name} is not a model folder or hub id that loads: {cause}") from error
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder model; a target must be decoder-only")
    return config


def load_model(settings: TargetConfig, config: PreTrainedConfig) -> PreTrainedModel:
    """The stock model, placed by transformers' own means."""
    distributed = _tensor_parallel(settings.tensor_parallel, config.get_text_config())
    device = _device(settings.device)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{settings.name} is quantised, which is not supported; use its 16-bit original")
    placement: dict[str, Any] = {"device_map": device}
    if settings.device_map:
        memory = {int(key) if str(key).isdigit() else key: most for key, most in settings.max_memory.items()} or None
        placement = {"device_map": settings.device_map, "max_memory": memory, "offload_folder": settings.offload_folder}
    if distributed:
        placement = {"distributed_config": distributed}
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(
        canonical_name(settings),
        config=config,
        dtype="float32" if settings.dtype == "auto" and device.type == "cpu" else settings.dtype,
        trust_remote_code=settings.trust_remote_code,
        **placement,
    )


def load_chat(settings: TargetConfig) -> Chat:
    """The tokenizer alone, for reading token ids."""
    return Chat(_tokenizer(settings), frozenset(), settings.template_args)


def load_target(settings: TargetConfig) -> Target:
    name, config = canonical_name(settings), read_config(settings)
    stored_dtype = config.dtype  # loading overwrites it
    model, tokenizer = load_model(settings, config), _tokenizer(settings)
    target = Target(model, tokenizer, settings, name, Identity.of(_saved_tensors(name, config), tokenizer, config))
    target.stored_dtype = stored_dtype
    return target


def read_identity(settings: TargetConfig, config: PreTrainedConfig) -> Identity:
    """From the target's files, so that dtype, device and placement cannot change it."""
    return Identity.of(_saved_tensors(canonical_name(settings), config), _tokenizer(settings), config)


def _saved_tensors(name: str, config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
    """They are memory-mapped, so only the parts that are looked at are read."""
    for file in _weight_files(name, config):
        try:
            yield from load_state_dict(file, disable_mmap=False).items()
        except SafetensorError as error:
            raise UserError(f"{file} is damaged: {error}") from error


def _weight_files(name: str, config: PreTrainedConfig) -> list[str]:
    for file in filter(None, (getattr(config, "transformers_weights", None), *WEIGHT_FILES)):
        if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            return get_checkpoint_shard_files(name, path)[0] if file.endswith(".json") else [path]
    raise UserError(f"target.name={name} has no weights: none of {', '.join(WEIGHT_FILES)} is there")


def _tokenizer(settings: TargetConfig) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(canonical_name(settings), trust_remote_code=settings.trust_remote_code)


def _tensor_parallel(size: int, config: PreTrainedConfig) -> Any:
    if size == 1:
        return None
    from transformers.distributed import DistributedConfig

    for key in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, key, None) or size) % size:
            raise UserError(f"target.tensor_parallel={size} does not divide the target's {key}, which is {heads}")
    if (count := join_ranks().count) != size:
        raise UserError(f"target.tensor_parallel={size} needs as many ranks, not {count}: launch with torchrun")
    return DistributedConfig(tp_size=size)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind == "cuda" and (index or "0") in map(str, range(torch.cuda.device_count())):
        return torch.device("cuda", int(index or torch.cuda.current_device()))
    raise UserError(f"target.device={name} is not on this machine ({torch.cuda.device_count()} CUDA devices)")
