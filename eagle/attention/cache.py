"""The storage of a ragged KV cache."""

import math
import mmap
from array import array
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from eagle.attention.spec import LayerSpec

WARM_BYTES = 2**26  # of a cache are kept for the next text: faulting them in would slow a short one by a tenth


class KVCache:
    """Keys and values in a fixed number of slots, one slot a token. Each sequence has a run of consecutive slots.

    `layers[i]` is [2, kv_heads, slots, head_dim], with the keys first. The tensors never move, so CUDA graphs and
    recorded passes can hold their addresses. On a CPU a slot takes memory only from when it is written until it is
    released.
    """

    def __init__(self, specs: Sequence[LayerSpec], slots: int) -> None:
        self.specs = specs
        self.slots = slots
        # Layers of one shape and device share a tensor, so that moving entries takes one operation for all of them.
        shapes = [(spec.kv_heads, spec.head_dim, spec.dtype, spec.device) for spec in specs]
        blocks = {shape: _Block(shapes.count(shape), *shape, slots) for shape in dict.fromkeys(shapes)}
        unused = {shape: iter(block.tensor) for shape, block in blocks.items()}
        self.layers: list[Tensor] = [next(unused[shape]) for shape in shapes]
        self.addresses = array("q", (part.data_ptr() for layer in self.layers for part in layer))
        self._blocks = list(blocks.values())

    def copy_slots(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy the slots `sources` [n] to `destinations` [n], in every layer."""
        for block in self._blocks:
            tensor = block.tensor
            vectors = tensor.view(-1, tensor.shape[-1])
            first_slots = torch.arange(0, len(vectors), self.slots, device=tensor.device)[:, None]
            old = (first_slots + sources.to(tensor.device)).flatten()
            new = (first_slots + destinations.to(tensor.device)).flatten()
            vectors.index_copy_(0, new, vectors.index_select(0, old))

    def read(self, start: int, length: int) -> list[Tensor]:
        """A copy of these slots, for `write`."""
        return [block.tensor[..., start : start + length, :].clone() for block in self._blocks]

    def write(self, start: int, saved: Sequence[Tensor], length: int) -> None:
        """Fill slots from the first `length` entries of what `read` gave."""
        for block, entries in zip(self._blocks, saved, strict=True):
            block.tensor[..., start : start + length, :] = entries[..., :length, :]

    def move(self, source: int, destination: int, length: int) -> None:
        """Copy a run of slots to another start. The two runs may overlap, so each layer goes through a copy."""
        for layer in self.layers:
            layer[:, :, destination : destination + length] = layer[:, :, source : source + length].clone()

    def release(self, start: int, length: int) -> None:
        """Give the memory of these slots back to the system, where that is possible. Their contents are lost."""
        for block in self._blocks:
            block.release(start, length)


class _Block:
    """The layers of one shape, as a tensor [layers, 2, kv_heads, slots, head_dim]."""

    def __init__(
        self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device, slots: int
    ) -> None:
        shape = (layers, 2, kv_heads, slots, head_dim)
        self._pages: mmap.mmap | None = None
        if device.type != "cpu":
            self.tensor = torch.zeros(shape, dtype=dtype, device=device)
            return
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        self.tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Linux
            self._pages = pages
            # With huge pages, a sequence's first token would take 2 MiB in every head of every layer.
            with suppress(OSError):  # a kernel that is built without them
                pages.madvise(mmap.MADV_NOHUGEPAGE)

    def release(self, start: int, length: int) -> None:
        if self._pages is None:
            return
        slots, head_dim = self.tensor.shape[-2:]
        slot_bytes = head_dim * self.tensor.itemsize
        for head_start in range(0, self.tensor.nbytes, slots * slot_bytes):
            # Only whole pages go: a page at either end may hold a neighbour's slots too.
            begin = head_start + start * slot_bytes
            end = begin + length * slot_bytes
            begin += -begin % mmap.PAGESIZE
            end -= end % mmap.PAGESIZE
            if end > begin:
                self._pages.madvise(mmap.MADV_DONTNEED, begin, end - begin)
