"""Layers that compute in fp32 from 16-bit weights which stay in their checkpoint's files.

A model is loaded like this when its weights will be packed for a CPU, so that it never has an fp32 copy.
"""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

CHUNK = 2**20  # weights that are widened at a time


class StoredLayer(nn.Module):
    """`stored` is a plain attribute, so that no cast of the model widens it."""

    def __init__(self, stored: Tensor, is_mapped: bool) -> None:
        super().__init__()
        self.stored = stored
        self._is_mapped = is_mapped
        # transformers takes a model's dtype and device from its first parameter.
        self.marker = nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """A copy in fp32, for code that reads a layer's weight."""
        weight = self.stored.float()
        self.release()
        return weight

    def release(self) -> None:
        """Take the weights out of this process's memory. They come back from their file when they are next read."""
        start = self.stored.data_ptr() + -self.stored.data_ptr() % mmap.PAGESIZE
        length = (self.stored.data_ptr() + self.stored.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if self._is_mapped and length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


class StoredLinear(StoredLayer):
    def __init__(self, stored: Tensor, bias: Tensor | None, is_mapped: bool, scratch: Tensor) -> None:
        """The layers of a model share `scratch`. A buffer for each call would leave the heap full of holes."""
        super().__init__(stored, is_mapped)
        self.out_features, self.in_features = stored.shape
        self.bias = bias
        self._scratch = scratch

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_inference_mode_enabled():  # a backward pass needs the whole weight
            return F.linear(x, self.weight, self.bias)
        columns = x.reshape(-1, self.in_features).T
        out = columns.new_empty(self.out_features, columns.shape[1])
        widened = self._scratch[: CHUNK - CHUNK % self.in_features].view(-1, self.in_features)
        for rows, place in zip(self.stored.split(len(widened)), out.split(len(widened)), strict=True):
            torch.mm(widened[: len(rows)].copy_(rows), columns, out=place)
        self.release()
        out = out.T.contiguous().view(*x.shape[:-1], self.out_features)
        return out if self.bias is None else out + self.bias


class StoredEmbedding(StoredLayer):
    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.stored).float()


def load_stored[Model: nn.Module](load: Callable[[], Model], dtype: torch.dtype) -> Model:
    """`load` gives a transformers model in fp32, from files whose matrices are all in `dtype`.

    Its plain linear layers and embeddings become stored ones. Everything else is as `load` makes it.
    """

    def keep_narrow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # transformers loads each tensor in the dtype of the placeholder that it replaces.
        if _can_be_stored(module) and name == "weight" and parameter.is_meta:
            return nn.Parameter(parameter.to(dtype))
        return None

    with register_module_parameter_registration_hook(keep_narrow):
        model = load()
    files = _unchanged_file_mappings()
    scratch = torch.empty(CHUNK, dtype=torch.float32)
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if not _can_be_stored(layer) or layer.get_parameter("weight").dtype != dtype:
                continue
            weight = layer.get_parameter("weight").detach()
            is_mapped = any(weight.data_ptr() in addresses for addresses in files)
            if isinstance(layer, nn.Linear):
                setattr(parent, name, StoredLinear(weight, layer.bias, is_mapped, scratch))
            else:
                setattr(parent, name, StoredEmbedding(weight, is_mapped))
    for parameter in model.parameters():
        if parameter.dtype == dtype:  # it is tied to a stored one
            parameter.data = parameter.data.float()
    return model


def _can_be_stored(module: nn.Module) -> bool:
    return type(module) is nn.Linear or (type(module) is nn.Embedding and module.max_norm is None)


def _unchanged_file_mappings() -> list[range]:
    """The addresses that hold nothing but what a file does. Only such pages can be dropped without loss."""
    mappings = psutil.Process().memory_maps(grouped=False)
    unchanged = [
        mapping for mapping in mappings if mapping.path.startswith("/") and not mapping.anonymous + mapping.swap
    ]
    return [range(*(int(end, 16) for end in mapping.addr.split("-"))) for mapping in unchanged]
