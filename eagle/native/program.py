"""A recorded pass, replayed for any number of tokens in one call."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from eagle.attention import CachedAttention, LayerSpec
from eagle.native.recorder import Note, Recorder, storage
from eagle.native.runtime import Rows, empty, launch
from eagle.native.simd import FLOAT
from eagle.native.steps import ARGUMENTS, CONSTANTS, FRAMES, table

LINE = 64  # bytes


class Program:
    """`function(attend, *inputs)` for inputs and results [1, N, ...]; `examples` are inputs with N = 1.

    Raises NotImplementedError for a function that does something which no step can.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], specs: Sequence[LayerSpec] = ()
    ) -> None:
        inputs = [example.clone() for example in examples]
        recorder = Recorder(inputs, specs)
        with torch.no_grad(), register_module_forward_hook(recorder.linear), recorder:
            results = function(recorder.attend, *inputs)
        outputs = [empty(*result.shape) for result in results]
        for output, result in zip(outputs, results, strict=True):
            recorder.copy(output, result)
        notes = _needed(recorder.notes, outputs)
        if unknown := next((note.unknown for note in notes if note.unknown), None):
            raise NotImplementedError(f"it uses {unknown}")

        arguments = {storage(tensor): region for region, tensor in enumerate([*inputs, *outputs], ARGUMENTS)}
        offsets, self._frame = _lay_out(notes, recorder.varying - arguments.keys())

        def operand(tensor: Tensor) -> tuple[int, int, int]:
            key, start = storage(tensor), int(tensor.storage_offset()) * FLOAT
            stride = tensor.stride(0) * FLOAT if tensor.dim() == 2 else 0
            if key in arguments:
                return arguments[key], stride, start
            return (FRAMES, stride, offsets[key] + start) if key in offsets else (CONSTANTS, stride, tensor.data_ptr())

        self.steps = table([note.fields | {name: operand(t) for name, t in note.operands.items()} for note in notes])
        self._sizes, self._shapes = [tensor.numel() for tensor in inputs], [tensor.shape[2:] for tensor in outputs]
        # The steps hold only addresses.
        constants = [t for note in notes for t in note.operands.values() if storage(t) not in recorder.varying]
        self._alive: Any = constants, function, specs

    def __call__(self, attention: CachedAttention | None, *inputs: Tensor) -> list[Tensor]:
        tokens = inputs[0].numel() // self._sizes[0]
        if [tensor.numel() for tensor in inputs] != [tokens * size for size in self._sizes]:
            raise ValueError(f"inputs of {self._sizes} numbers a token were expected: {[x.shape for x in inputs]}")
        outputs = [empty(1, tokens, *shape) for shape in self._shapes]
        rows = None
        if attention:
            cache, layout = attention.cache, attention.layout
            rows = Rows(cache.addresses, cache.capacity, attention.first, layout.lengths, layout.visible.contiguous())
        frames = empty(tokens, self._frame // FLOAT)
        launch(self.steps, tokens, [frames, *(tensor.float().contiguous() for tensor in inputs), *outputs], rows)
        return outputs


def _needed(notes: list[Note], outputs: Sequence[Tensor]) -> list[Note]:
    """Those that the outputs or the cache depend on."""
    wanted, kept = set(map(storage, outputs)), []
    for note in reversed(notes):
        if "out" not in note.operands or storage(note.operands["out"]) in wanted:
            wanted.update(map(storage, note.operands.values()))
            kept.append(note)
    return kept[::-1]


def _lay_out(notes: list[Note], temporaries: set[int]) -> tuple[dict[int, int], int]:
    """Each temporary's place in a token's frame, and the frame's size. Places are reused, to stay in the cache."""
    used = [
        {storage(t): t.untyped_storage().nbytes() for t in note.operands.values() if storage(t) in temporaries}
        for note in notes
    ]
    last = {key: number for number, sizes in enumerate(used) for key in sizes}
    offsets, free, end = dict[int, int](), defaultdict[int, list[int]](list), 0
    for number, sizes in enumerate(used):
        for key, size in sizes.items():
            if key not in offsets and free[size]:
                offsets[key] = free[size].pop()
            elif key not in offsets:
                offsets[key], end = end, end + math.ceil(size / LINE) * LINE
        for key, size in sizes.items():
            if last[key] == number:
                free[size].append(offsets[key])
    return offsets, end | LINE  # an odd number of lines, so that tokens do not crowd into the same cache sets
