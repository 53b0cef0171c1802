"""Graphs: what a function does to tensors is captured once for each shape of its inputs, and then replayed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

MOST_GRAPHS = 128


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], Any]
    function: Callable[[], Any]  # kept, since the graph holds only the addresses of the tensors that it uses


class Graphs:
    """The graphs of one set of caches. Each device has a subclass that captures them."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()  # the least recently used first

    def run(self, key: Hashable, function: Callable[[Any], Any], inputs: Any) -> Any:
        """`function(inputs)`, where `key` stands for everything else that the function reads.

        `inputs` are tensors and hashable constants, in nested tuples and dataclasses. The function may run several
        times, so it must not spoil its own inputs. The result is a copy, since the next replay overwrites the graph's.
        """
        tensors: list[Tensor] = []
        key = key, _describe(inputs, tensors)
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            for buffer, tensor in zip(graph.inputs, tensors, strict=True):
                buffer.copy_(tensor)
            return _map_tensors(Tensor.clone, graph.replay())

        buffers = [tensor.clone() for tensor in tensors]
        unused = iter(buffers)
        in_buffers = _map_tensors(lambda _: next(unused), inputs)

        def call() -> Any:
            # Each run gets new dataclasses, without what an earlier one has cached in them.
            return function(_map_tensors(lambda buffer: buffer, in_buffers))

        result, replay = self._capture(call)
        self._graphs[key] = _Graph(buffers, replay, call)
        while len(self._graphs) > 1 and self._is_full():
            self._graphs.popitem(last=False)
        return _map_tensors(Tensor.clone, result)

    def _capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        """The result of a real run, and a way to repeat it."""
        raise NotImplementedError

    def _is_full(self) -> bool:
        return len(self._graphs) > MOST_GRAPHS


def _describe(value: Any, tensors: list[Tensor]) -> Hashable:
    """All of `value` but the contents of its tensors, which are added to `tensors`."""
    if isinstance(value, tuple):
        return tuple([_describe(item, tensors) for item in value])
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if value.__hash__ is None:  # a dataclass that is not frozen
        return tuple([_describe(getattr(value, name), tensors) for name in value.__match_args__])
    return value


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same nested tuples and dataclasses, with `function` applied to each tensor."""
    if isinstance(value, tuple):
        items = [_map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Tensor):
        return function(value)
    if value.__hash__ is None:
        return type(value)(*[_map_tensors(function, getattr(value, name)) for name in value.__match_args__])
    return value
