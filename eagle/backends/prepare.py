"""Makes a module's passes fast, checks each change against the eager result, and reports what runs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from eagle.attention import Attention, AttentionMetadata, CacheSpans, KVCache, LayerSpec, Span
from eagle.backends.fallback import TOLERANCE, attempt, check_close
from eagle.backends.flash import PAGE_SLOTS
from eagle.backends.kernels import EAGER_KERNEL, cached_attention, check_kernel, describe_kernel
from eagle.backends.packing import pack_linears, watch_linears
from eagle.backends.tuning import Tuning

CHECK_TOKENS = 7
QUANTIZING_TOLERANCE = 0.2  # between 8-bit weights and the exact ones
QUANTIZED_TOLERANCE = 0.02  # between two ways to run them: last bits decide how an activation is rounded

# (the cache, the metadata, the inputs) -> the outputs
Program = Callable[[KVCache | None, AttentionMetadata | None, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Pass:
    """One way to run a module: `function(attention, *inputs)` returns a sequence of tensors.

    Inputs and outputs are [1, N, ...]. Outside attention, the function must treat every token alike.
    """

    function: Callable[..., Sequence[Tensor]]
    examples: Callable[[int], Sequence[Tensor]]  # N -> inputs like real ones, and the same on every call
    recordable: bool = True  # false for a lone matrix product, which a recording would only slow


class Prepared:
    """A module and its passes. It runs them eagerly until `prepare` has tuned it."""

    def __init__(self, name: str, module: nn.Module, passes: Mapping[Any, Pass], specs: Sequence[LayerSpec]) -> None:
        self.name = name
        self.module = module
        self.passes: dict[Hashable, Pass] = dict(passes)
        self.specs = specs
        self.tuning = Tuning()
        self.packing: list[str] = []
        self._programs: dict[Hashable, Program] = {}

    def run(
        self, key: Hashable, *inputs: Tensor, cache: KVCache | None = None, metadata: AttentionMetadata | None = None
    ) -> Sequence[Tensor]:
        """Run the pass `key`. One that attends needs `cache` and `metadata`."""
        if program := self._programs.get(key):
            return program(cache, metadata, inputs)
        attention = self._attention(cache, metadata) if cache and metadata else []
        return self.passes[key].function(attention, *inputs)

    def add(self, key: Hashable, new: Pass) -> None:
        """Add a pass through the same layers, which is tuned as the others are."""
        self.passes[key] = new
        if self.tuning.recorded:
            expected = self.run_examples(key)
            with attempt(self.name, "one of its recorded passes") as undo:
                undo.callback(self._programs.pop, key, None)
                self.record(key)
                self.check({key: expected})

    def describe(self) -> list[str]:
        """The speed passes in use, for reports."""
        tuning = self.tuning
        used = {"recorded passes": tuning.recorded, "compiled layers": tuning.compiled, "CUDA graphs": tuning.graphs}
        return self.packing + [name for name, is_used in used.items() if is_used]

    def describe_kernel(self) -> str:
        return describe_kernel(self.tuning.kernel, self.specs)

    @torch.inference_mode()
    def run_examples(self, key: Hashable, tokens: int = CHECK_TOKENS) -> Sequence[Tensor]:
        """The outputs of a pass for its own example inputs, as one sequence in a cache of its own."""
        inputs = self.passes[key].examples(tokens)
        if not self.specs:
            return self.run(key, *inputs)
        spans = CacheSpans.of([Span(0, 0, PAGE_SLOTS)], inputs[0].device)
        cache = KVCache(self.specs, PAGE_SLOTS)
        return self.run(key, *inputs, cache=cache, metadata=AttentionMetadata.causal(spans, [tokens]))

    def run_all_examples(self, tokens: int = CHECK_TOKENS) -> dict[Hashable, Sequence[Tensor]]:
        return {key: self.run_examples(key, tokens) for key in self.passes}

    def check(self, expected: Mapping[Hashable, Sequence[Tensor]], tolerance: float = 0.0) -> None:
        """Raise unless each pass still gives what `run_examples` gave before."""
        tolerance = max(tolerance, QUANTIZED_TOLERANCE * self.tuning.quantized)
        for key, outputs in expected.items():
            for found, output in zip(self.run_examples(key), outputs, strict=True):
                check_close(found, output, max(tolerance, TOLERANCE.get(output.dtype, 0)))

    def record(self, key: Hashable) -> None:
        from eagle.backends.cpu.program import RecordedPass

        own = self.passes[key]
        if own.recordable:
            self._programs[key] = RecordedPass(own.function, own.examples(1), self.specs)

    def forget_recordings(self) -> None:
        self._programs.clear()

    def _attention(self, cache: KVCache, metadata: AttentionMetadata) -> Attention:
        layers = [cached_attention(self.tuning.kernel, cache, layer, metadata) for layer in range(len(cache.specs))]
        if not self.tuning.compiled:
            return layers
        from eagle.backends.compiling import OpaqueAttend

        return [OpaqueAttend(layer) for layer in layers]


def prepare(prepared: Prepared, wanted: Tuning, layers: Sequence[nn.Module], reused: bool = False) -> None:
    """Apply the `wanted` speed passes in place, to a target or to a head.

    After each, every pass must give what it gave eagerly. A speed pass that fails, in that or any other way, is undone
    with a warning. `layers` are the modules to compile. A `reused` module runs several times a round.
    """

    def turn_on(undo: ExitStack, **changes: Any) -> None:
        undo.callback(setattr, prepared, "tuning", prepared.tuning)
        prepared.tuning = replace(prepared.tuning, **changes)

    changes_module = prepared.passes and (wanted.packed or wanted.compiled)
    with watch_linears(prepared.module) as linear_calls:
        expected = prepared.run_all_examples() if changes_module else {}

    if wanted.kernel != EAGER_KERNEL:
        with attempt(prepared.name, f"the attention kernel {wanted.kernel}") as undo:
            check_kernel(wanted.kernel, prepared.specs)
            turn_on(undo, kernel=wanted.kernel)

    if wanted.packed and expected:
        with attempt(prepared.name, "packed weights") as undo:
            packing = pack_linears(linear_calls, undo, wanted.quantized, reused)
            prepared.check(expected, QUANTIZING_TOLERANCE * wanted.quantized)
            if wanted.quantized:
                expected = prepared.run_all_examples()
            prepared.packing = packing
            turn_on(undo, packed=True, quantized=wanted.quantized)

    attends_natively = prepared.describe_kernel() in ("native", "")
    if wanted.recorded and prepared.tuning.packed and attends_natively:
        with attempt(prepared.name, "recorded passes") as undo:
            undo.callback(prepared.forget_recordings)
            for key in prepared.passes:
                prepared.record(key)
            prepared.check(expected)
            turn_on(undo, recorded=True)

    if wanted.compiled and expected and not prepared.tuning.recorded:
        with attempt(prepared.name, "compiled layers") as undo:
            from eagle.backends.compiling import compile_modules

            compile_modules(layers, undo)
            turn_on(undo, compiled=True)
            prepared.run_all_examples(1)  # one token is a graph of its own; the check's size makes the general one
            prepared.check(expected)

    prepared.tuning = replace(prepared.tuning, graphs=wanted.graphs)
