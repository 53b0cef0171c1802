"""Loads a target from a model folder or a hub id: whole, or only its config, tokenizer or identity."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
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

from eagle.backends import cpu
from eagle.backends.stored import load_stored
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
    """Return the hub id, or the folder's absolute path, so that a head finds its target from any working directory."""
    name = settings.name or DEFAULT_TARGET
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def read_config(settings: TargetConfig) -> PreTrainedConfig:
    """Read the target's config alone, which is enough to check a job before any weights are read."""
    name = canonical_name(settings)
    if Path(name).expanduser().is_file():
        raise UserError(f"target.name={name} is a file; give the folder that holds the model")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(f"target.name={name} is not a model folder: it does not exist")
    with _as_user_error(f"target.name={name} is not a model folder or hub id that loads"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder model; a target must be decoder-only")
    return config


def load_model(settings: TargetConfig, config: PreTrainedConfig) -> PreTrainedModel:
    """Load the unchanged transformers model, on the devices that `settings` name."""
    distributed = _tensor_parallel(settings.tensor_parallel, config.get_text_config())
    device = _device(settings.device)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{settings.name} is quantised, which is not supported; use its 16-bit original")

    name = canonical_name(settings)
    failure = f"target.name={name} does not load"
    placement: dict[str, Any]
    if distributed:
        placement = {"distributed_config": distributed}
    elif settings.device_map:
        placement = {
            "device_map": settings.device_map,
            "max_memory": _max_memory(settings),
            "offload_folder": settings.offload_folder,
        }
        failure += f" with target.device_map={settings.device_map}"
        if settings.max_memory:
            failure += f" and target.max_memory={settings.max_memory}"
    else:
        placement = {"device_map": device}

    dtype = "float32" if settings.dtype == "auto" and device.type == "cpu" else settings.dtype
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with _as_user_error(failure):
        return AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=settings.trust_remote_code, **placement
        )


def load_chat(settings: TargetConfig) -> Chat:
    """Load the tokenizer and the chat template without the model, which is enough to show token ids as text."""
    return Chat(_tokenizer(settings), frozenset(), settings.template_args)


def load_target(settings: TargetConfig, prepared: bool = False) -> Target:
    """Load the model and its tokenizer, and make a `Target` of them."""
    name = canonical_name(settings)
    config = read_config(settings)
    stored_dtype = config.dtype  # loading overwrites it
    load = partial(load_model, settings, config)
    narrow_dtype = _dtype_to_keep(settings, config)
    model = load_stored(load, narrow_dtype) if narrow_dtype else load()
    tokenizer = _tokenizer(settings)
    identity = Identity.of(_saved_tensors(name, config), tokenizer, config)
    target = Target(model, tokenizer, settings, name, identity, prepared)
    target.stored_dtype = stored_dtype
    return target


def read_identity(settings: TargetConfig, config: PreTrainedConfig) -> Identity:
    """Compute the target's identity from its files, so that dtype, device and placement cannot change it."""
    tensors = _saved_tensors(canonical_name(settings), config)
    return Identity.of(tensors, _tokenizer(settings), config)


def _dtype_to_keep(settings: TargetConfig, config: PreTrainedConfig) -> torch.dtype | None:
    """The 16-bit dtype of all the matrices in the model's files, if it has one and will be packed for a CPU."""
    is_placed = settings.device_map or settings.tensor_parallel > 1
    is_fp32_on_cpu = settings.dtype in ("auto", "float32") and _device(settings.device).type == "cpu"
    if (
        is_placed
        or getattr(config, "quantization_config", None)
        or not (is_fp32_on_cpu and settings.pack and cpu.SUPPORTED)
    ):
        return None
    dtypes = {tensor.dtype for _, tensor in _saved_tensors(canonical_name(settings), config) if tensor.dim() == 2}
    return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else None


def _saved_tensors(name: str, config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
    """Yield each saved tensor with its name. They are memory-mapped, so only the parts that are used are read."""
    for file in _weight_files(name, config):
        with _as_user_error(f"target.name={name} does not load: {file} is damaged"):
            tensors = load_state_dict(file, disable_mmap=False)
        yield from tensors.items()


def _weight_files(name: str, config: PreTrainedConfig) -> list[str]:
    """Return the local paths of the files that hold the model's weights."""
    named_in_config = getattr(config, "transformers_weights", None)
    candidates = (named_in_config, *WEIGHT_FILES) if named_in_config else WEIGHT_FILES
    for file in candidates:
        with _as_user_error(f"target.name={name} does not load: its {file} cannot be read"):
            path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
            if path and file.endswith(".json"):
                shards, _ = get_checkpoint_shard_files(name, path)
                return shards
        if path:
            return [path]
    raise UserError(f"target.name={name} has no weights: none of {', '.join(WEIGHT_FILES)} is there")


def _tokenizer(settings: TargetConfig) -> PreTrainedTokenizerBase:
    name = canonical_name(settings)
    with _as_user_error(f"target.name={name} has no tokenizer that loads"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code)


def _max_memory(settings: TargetConfig) -> dict[int | str, Any] | None:
    """Return `max_memory` as transformers takes it. A GPU's key must be an integer, and the command line gives text."""
    limits = {int(key) if str(key).isdigit() else key: limit for key, limit in settings.max_memory.items()}
    return limits or None


def _tensor_parallel(size: int, config: PreTrainedConfig) -> Any:
    """Return the `DistributedConfig` that splits the model over `size` ranks, or None for a single one."""
    if size == 1:
        return None
    from transformers.distributed import DistributedConfig

    for key in ("num_attention_heads", "num_key_value_heads"):
        heads = getattr(config, key, None)
        if heads and heads % size:
            raise UserError(f"target.tensor_parallel={size} does not divide the target's {key}, which is {heads}")
    ranks = join_ranks().count
    if ranks != size:
        raise UserError(f"target.tensor_parallel={size} needs as many ranks, not {ranks}: launch with torchrun")
    return DistributedConfig(tp_size=size)


def _device(name: str) -> torch.device:
    """Return the device that `target.device` names. Raise UserError if this machine does not have it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    gpus = [str(number) for number in range(torch.cuda.device_count())]
    if kind == "cuda" and gpus and not index:
        return torch.device("cuda", torch.cuda.current_device())
    if kind == "cuda" and index in gpus:
        return torch.device("cuda", int(index))
    raise UserError(f"target.device={name} is not on this machine ({len(gpus)} CUDA devices)")


@contextmanager
def _as_user_error(failure: str) -> Iterator[None]:
    """Turn what transformers raises about the user's model into a UserError that starts with `failure`."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise  # a caller may catch these to try a smaller dtype or another device
    except Exception as error:  # the hub client, the config's checks and each file format raise their own kinds
        first_line, _, rest = str(error).strip().partition("\n")
        cause = f"{first_line} {rest}" if first_line.rstrip().endswith(":") else first_line
        raise UserError(f"{failure}: {' '.join(cause.split())}") from error
