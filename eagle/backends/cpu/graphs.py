"""CPU graphs: a function's torch operations and kernel launches, as a list of calls on buffers that stay in place.

A round's tensors are tiny, so its time outside the kernels goes to Python and to torch's dispatch. A replay has
neither. Views cost nothing, what depends on shapes alone is computed once, and most other operations are one call of
NumPy.

Unlike one in a CUDA graph, the function may branch on `bool(tensor)` or `tensor.item()`. Each such read ends a segment,
and what follows it is captured when that value first occurs.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from eagle.backends.cpu.operations import bind
from eagle.backends.graphs import Graphs

aten = torch.ops.aten

MOST_BYTES = 2**26  # in the buffers of all graphs
READS = {aten.item, aten.is_nonzero, aten._local_scalar_dense}
READ_ONLY_SHAPES = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}


class CpuGraphs(Graphs):
    def _capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        tape = _Tape(function)
        return tape.capture([]), tape

    def _is_full(self) -> bool:
        tapes = (graph.replay for graph in self._graphs.values())
        return super()._is_full() or sum(tape.bytes for tape in tapes if isinstance(tape, _Tape)) > MOST_BYTES


def is_capturing() -> bool:
    return _capture.get() is not None


def run_launch(call: Callable[[], object], tensors: Sequence[Tensor], kept: object) -> None:
    """Run a kernel, which writes only to the first of `tensors` and to empty ones.

    A graph that is being captured takes it, and holds on to `kept`.
    """
    if capture := _capture.get():
        capture.launch(call, tensors, kept)
    else:
        call()


@dataclass
class _Segment:
    """The calls from the function's start, or from one read of a value, up to the next read or the end."""

    calls: list[Callable[[], object]] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # every operation, with its result unless that is a view
    read: np.ndarray | None = None  # the one number that it ends by reading
    following: dict[Hashable, "_Segment"] = field(default_factory=dict)  # by that number
    outputs: Any = None  # of the function, if it ends here


class _Tape:
    """One graph. Calling it replays it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.first = _Segment()
        self.constants: set[int] = set()  # the storages that were made from shapes and Python numbers alone
        self.bytes = 0

    def __call__(self) -> Any:
        segment = self.first
        replayed = []
        with np.errstate(all="ignore"):
            while True:
                for call in segment.calls:
                    call()
                if segment.read is None:
                    return segment.outputs
                replayed.append(segment)
                if segment.read.item() not in segment.following:
                    return self.capture(replayed)
                segment = segment.following[segment.read.item()]

    def capture(self, replayed: list[_Segment]) -> Any:
        """Run the function, and capture what it does after the segments that have just been `replayed`."""
        capture = _Capture(self, replayed)
        previous = _capture.set(capture)
        try:
            with capture:
                capture.segment.outputs = self.function()
        finally:
            _capture.reset(previous)
        for parent, value, segment in capture.new_segments:  # only now, so that a failure leaves none unfinished
            parent.following[value] = segment
        return capture.segment.outputs


class _Capture(TorchDispatchMode):
    """Within the replayed segments it runs nothing, and gives the function their own buffers as results."""

    def __init__(self, tape: _Tape, replayed: list[_Segment]) -> None:
        super().__init__()
        self.tape = tape
        self.segment = tape.first
        self.new_segments: list[tuple[_Segment, Hashable, _Segment]] = []
        self._known: Iterator[Any] | None = iter(tape.first.results) if replayed else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in READS:
            return self._branch(args[0], func(*args))
        kwargs = kwargs or {}
        if self._known:
            result = self._next_known(func)
            return func(*args, **kwargs) if result is None else result
        result, is_view = self._run(func, args, kwargs)
        self.segment.results.append((func, None if is_view else result))
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, only to keep it out of `__torch_dispatch__`."""
        return False

    def launch(self, call: Callable[[], object], tensors: Sequence[Tensor], kept: object) -> None:
        if self._known:
            self._next_known(run_launch)
            return
        self._restore_at_start(tensors[0])  # only this one can be both read and written
        call()
        self.segment.calls.append(call)
        self.segment.results.append((run_launch, (tensors, kept)))

    def _next_known(self, operation: Any) -> Any:
        earlier, result = next(self._known or iter(()), (None, None))
        if earlier is not operation:
            raise RuntimeError(f"a second run of the same step did {operation} in place of {earlier}")
        return result

    def _branch(self, tensor: Tensor, value: Any) -> Any:
        ended = self.segment
        with _disable_current_modes():
            ended.read = tensor.numpy()
        if known := ended.following.get(ended.read.item()):
            self.segment = known
            self._known = iter(known.results)
        else:
            self.segment = _Segment()
            self._known = None
            self.new_segments.append((ended, ended.read.item(), self.segment))
        return value

    def _run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The operation's result, and whether that has no memory of its own."""
        constants = self.tape.constants
        inputs = {_storage(tensor) for tensor in _tensors_in((*args, *kwargs.values()))}
        if func._schema.is_mutable:
            for tensor in _tensors_in((args[0], kwargs.get("out"))):
                self._restore_at_start(tensor)
            self.segment.calls.append(partial(func, *args, **kwargs))
            return func(*args, **kwargs), False

        result = func(*args, **kwargs)
        outputs = [tensor for tensor in _tensors_in((result,)) if _storage(tensor) not in inputs and tensor.numel()]
        self.tape.bytes += sum(tensor.nbytes for tensor in outputs)
        if func.overloadpacket == aten.empty:  # a kernel will fill it
            return result, not outputs
        is_constant = inputs <= constants or func.overloadpacket in READ_ONLY_SHAPES
        if is_constant and torch.Tag.nondeterministic_seeded not in func.tags:
            constants.update(_storage(tensor) for tensor in outputs)
        elif outputs:
            self.segment.calls.append(bind(func, args, kwargs, result))
        return result, not outputs

    def _restore_at_start(self, tensor: Tensor) -> None:
        """A constant that is about to be changed in place must be set afresh in each replay."""
        if _storage(tensor) in self.tape.constants:
            self.tape.constants.remove(_storage(tensor))
            storage = tensor.untyped_storage()
            self.tape.first.calls.insert(0, partial(storage.copy_, storage.clone()))


_capture: ContextVar[_Capture | None] = ContextVar("capture", default=None)


def _storage(tensor: Tensor) -> int:
    """Names a tensor's memory. A tape keeps all its tensors alive, so no address is reused."""
    return tensor.untyped_storage().data_ptr()


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
