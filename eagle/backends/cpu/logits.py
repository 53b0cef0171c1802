"""Launches the kernels for the functions of `backends.sampling`, under the same names."""

import torch
from torch import Tensor

from eagle.backends.cpu.runtime import empty, launch
from eagle.backends.cpu.steps import Op, single_step


def argmax(logits: Tensor) -> Tensor:
    _, indices = _rank(logits, 1, with_probabilities=False)
    return indices[..., 0]


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return _rank(logits, count, with_probabilities=True)


def scale(logits: Tensor, temperature: Tensor) -> Tensor:
    logits = logits.contiguous()
    _launch(Op.SCALE, logits, _for_each_row(temperature, logits, torch.float32))
    return logits


def nucleus_floor(logits: Tensor, floor: Tensor, top_p: Tensor) -> Tensor:
    out = empty(*logits.shape[:-1], 1)
    settings = (_for_each_row(setting, logits, torch.float32) for setting in (floor, top_p))
    _launch(Op.NUCLEUS, logits, *settings, empty(*logits.shape), out)
    return out


def perturb(logits: Tensor, floor: Tensor, tokens: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    if tokens.shape != logits.shape[-1:]:
        raise RuntimeError(f"logits of the shape {list(logits.shape)} cannot be those of {list(tokens.shape)} tokens")
    logits = logits.contiguous()
    same_tokens = tokens.long().contiguous().expand(logits.numel() // len(tokens), -1)
    keys = (_for_each_row(key, logits, torch.int64) for key in (seeds, positions))
    _launch(Op.PERTURB, logits, _for_each_row(floor, logits, torch.float32), same_tokens, *keys)
    return logits


def _rank(logits: Tensor, count: int, with_probabilities: bool) -> tuple[Tensor, Tensor]:
    *shape, size = logits.shape
    if not 0 < count <= size:
        raise RuntimeError(f"there are no best {count} of {size} logits")
    best = empty(*shape, count)
    indices = empty(*shape, count, dtype=torch.int64)
    _launch(Op.RANK, logits, best, indices, rows=count, group=with_probabilities)
    return best, indices


def _for_each_row(values: Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).expand(*logits.shape[:-1], 1).reshape(-1, 1)


def _launch(op: Op, logits: Tensor, *tensors: Tensor, **fields: int) -> None:
    size = logits.shape[-1]
    launch(single_step(op=op, size=size, **fields), logits.numel() // size, (logits.contiguous(), *tensors))
