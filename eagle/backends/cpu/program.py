"""A pass that is recorded on one token, and replayed for any number of tokens in one call."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from eagle.attention import AttentionMetadata, KVCache, LayerSpec
from eagle.backends.cpu.graphs import is_capturing
from eagle.backends.cpu.recorder import RecordedStep, Recorder, storage
from eagle.backends.cpu.runtime import CacheAccess, empty, launch
from eagle.backends.cpu.simd import CACHE_LINE, FLOAT
from eagle.backends.cpu.steps import ARGUMENTS, CONSTANTS, FRAMES, Op, table

_reused = threading.local()


class RecordedPass:
    """The recording of `function(attention, *inputs)`, whose inputs and results are [1, N, ...].

    `examples` are inputs with N = 1. Raises NotImplementedError if the function does something that no step can.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], specs: Sequence[LayerSpec] = ()
    ) -> None:
        inputs = [example.clone() for example in examples]
        recorder = Recorder(inputs)
        with torch.no_grad(), register_module_forward_hook(recorder.note_linear), recorder:
            results = function(recorder.attention(specs), *inputs)
        outputs = [empty(*result.shape) for result in results]
        for output, result in zip(outputs, results, strict=True):
            recorder.copy(output, result)
        steps = _needed_steps(recorder.steps, outputs)
        for step in steps:
            if step.unsupported:
                raise NotImplementedError(f"it uses {step.unsupported}")

        regions = {storage(tensor): region for region, tensor in enumerate([*inputs, *outputs], ARGUMENTS)}
        frame_offsets, self._frame_bytes = _lay_out_frame(steps, recorder.varying - regions.keys())

        def operand(tensor: Tensor) -> tuple[int, int, int]:
            key = storage(tensor)
            offset = int(tensor.storage_offset()) * tensor.itemsize
            stride = tensor.stride(0) * FLOAT if tensor.dim() == 2 else 0
            if key in regions:
                return regions[key], stride, offset
            if key in frame_offsets:
                return FRAMES, stride, frame_offsets[key] + offset
            return CONSTANTS, stride, tensor.data_ptr()

        self.steps = table([step.fields | {name: operand(t) for name, t in step.operands.items()} for step in steps])
        self._attends = any(step.fields["op"] in (Op.WRITE_KV, Op.ATTEND) for step in steps)
        self._input_sizes = [tensor.numel() for tensor in inputs]
        self._output_shapes = [tensor.shape[2:] for tensor in outputs]
        # The table holds only addresses, so whatever it points at must be kept.
        operands = [tensor for step in steps for tensor in step.operands.values()]
        constants = [tensor for tensor in operands if storage(tensor) not in recorder.varying]
        self._kept = (constants, function, specs)

    def __call__(
        self, cache: KVCache | None, metadata: AttentionMetadata | None, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        tokens = inputs[0].numel() // self._input_sizes[0]
        if [tensor.numel() for tensor in inputs] != [tokens * size for size in self._input_sizes]:
            shapes = [list(tensor.shape) for tensor in inputs]
            raise RuntimeError(f"a pass with inputs of {self._input_sizes} numbers a token was given {shapes}")
        access = None
        if cache and metadata:
            access = CacheAccess(cache.addresses, cache.slots, metadata)
        elif self._attends:
            raise RuntimeError("a pass that attends needs a cache and attention metadata")
        frames = _frames(tokens, self._frame_bytes // FLOAT)
        arguments = [tensor.float().contiguous() for tensor in inputs]
        outputs = [empty(1, tokens, *shape) for shape in self._output_shapes]
        launch(self.steps, tokens, [frames, *arguments, *outputs], access)
        return outputs


def _frames(tokens: int, floats: int) -> Tensor:
    """Each thread reuses its own. New ones for each chunk of a prompt would leave holes between the kept features."""
    if is_capturing():  # a graph owns its buffers, and every run of its function must do the same operations
        return empty(tokens, floats)
    if len(getattr(_reused, "frames", ())) < tokens * floats:
        _reused.frames = empty(tokens * floats)
    return _reused.frames[: tokens * floats].view(tokens, floats)


def _needed_steps(steps: list[RecordedStep], outputs: Sequence[Tensor]) -> list[RecordedStep]:
    """The steps that the outputs or the cache depend on."""
    needed_storages = {storage(output) for output in outputs}
    needed = []
    for step in reversed(steps):
        writes_cache = "out" not in step.operands
        if writes_cache or storage(step.operands["out"]) in needed_storages:
            needed_storages.update(storage(tensor) for tensor in step.operands.values())
            needed.append(step)
    return needed[::-1]


def _lay_out_frame(steps: list[RecordedStep], temporaries: set[int]) -> tuple[dict[int, int], int]:
    """Each temporary's offset in a token's frame, and the frame's size in bytes.

    A temporary takes the place of one that is no longer needed, so that frames stay in the processor's cache.
    """
    sizes_by_step = [
        {storage(t): t.untyped_storage().nbytes() for t in step.operands.values() if storage(t) in temporaries}
        for step in steps
    ]
    last_use = {key: index for index, sizes in enumerate(sizes_by_step) for key in sizes}
    offsets: dict[int, int] = {}
    free_by_size: defaultdict[int, list[int]] = defaultdict(list)
    end = 0
    for index, sizes in enumerate(sizes_by_step):
        for key, size in sizes.items():
            if key in offsets:
                continue
            if free_by_size[size]:
                offsets[key] = free_by_size[size].pop()
            else:
                offsets[key] = end
                end += math.ceil(size / CACHE_LINE) * CACHE_LINE
        for key, size in sizes.items():
            if last_use[key] == index:
                free_by_size[size].append(offsets[key])
    # An odd number of lines keeps the tokens' frames from crowding into the same cache sets.
    return offsets, end | CACHE_LINE
