"""A head that is made ready for decoding, and the base class of the drafters that run one."""

import copy
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn

from eagle.backends import Pass, Prepared, prepare
from eagle.backends.cuda import has_triton
from eagle.backends.packing import plain_linear
from eagle.config import DecodeConfig
from eagle.decoding import DraftContext, Drafter
from eagle.methods.head import Head
from eagle.methods.vocabulary import default_draft_vocab_size, frequent_tokens
from eagle.target import Target


class PreparedHead:
    """A copy of a head in the target's dtype, with the speed passes that suit the target.

    Packed weights are rounded to 8 bits. With `frequent`, a head that has the whole vocabulary drafts only
    frequent tokens. Either can change a draft, but never the output.
    """

    def __init__(self, head: Head, target: Target, window: int | None = None, frequent: bool = False) -> None:
        self.target = target
        self.arch = head.arch
        self.max_depth = head.arch.max_depth
        self.drafter_type: type[Drafter] = head.drafter_type
        wanted = target.prepare()
        target.prepare_taps(self.arch.taps)
        has_int8_kernel = target.device.type == "cpu" or (has_triton(target.device) and target.dtype.itemsize == 2)
        wanted = replace(wanted, quantized=wanted.packed and has_int8_kernel)

        module = _copy(head).to(target.device, target.dtype).eval().requires_grad_(False)
        module.attach(target)
        self.module = module
        self.specs = module.cache_specs(window)
        self.vocabulary = module.target_ids()
        tunable = nn.ModuleList([module])
        if frequent:
            known = frequent_tokens(target) if head.frequent_tokens is None else head.frequent_tokens
            self.vocabulary = known.to(target.device)

        is_reduced = len(self.vocabulary) < self.arch.draft_vocab_size
        if self.arch.own_output:
            if is_reduced:
                module.lm_head = plain_linear(module.lm_head.weight[self.vocabulary], None)
        elif is_reduced or wanted.quantized:
            # It needs an output layer of its own, which packing replaces in this holder.
            layer = plain_linear(*target.output_weights(self.vocabulary)) if is_reduced else target.output
            module.shared["lm_head"] = nn.Sequential(layer)
            tunable.append(module.shared["lm_head"])
        else:
            module.shared["lm_head"] = target.decoding_output

        passes = module.passes()
        if module.shared.get("lm_head") is not target.decoding_output:
            width = module.output_size(self.arch)
            passes["logits"] = Pass(
                lambda _, output: [module.logits(output)],
                lambda count: [module.example(count, width)],
                recordable=False,
            )
        self.backend = Prepared("The head", tunable, passes, self.specs)
        prepare(self.backend, wanted, [module], reused=True)
        self.run = self.backend.run

    def describe(self) -> dict[str, Any]:
        """What runs, whatever its weights are."""
        return {
            "architecture": asdict(self.arch),
            "tuning": self.backend.describe(),
            "draft_vocab_size": len(self.vocabulary),
        }

    def logits(self, output: Tensor) -> Tensor:
        """[..., output size] -> [..., draft vocabulary] in fp32, as training computed them."""
        logits = self.module.logits(output)
        return logits.float() if self.arch.own_output else self.target.finish_logits(logits)

    def drafter(self, context: DraftContext) -> Drafter:
        return self.module.drafter_type(context, self)


class PreparedHeads:
    """Gives the prepared head for decode settings. Settings that make no difference to it share one."""

    def __init__(self, head: Head | None, target: Target) -> None:
        self._head = head
        self._target = target
        self._prepared: dict[tuple[int | None, bool], PreparedHead] = {}

    def __call__(self, decode: DecodeConfig) -> PreparedHead | None:
        if self._head is None:
            return None
        arch = self._head.arch
        can_be_reduced = arch.draft_vocab_size == arch.vocab_size > default_draft_vocab_size(arch.vocab_size)
        key = decode.window, can_be_reduced and decode.drafts_frequent_tokens
        if key not in self._prepared:
            self._prepared[key] = PreparedHead(self._head, self._target, *key)
        return self._prepared[key]


def _copy(head: Head) -> Head:
    """Its matrices share their memory with the head's, since a cast or packing will mostly replace them."""
    uncopied: dict[int, Any] = {id(shared): shared for shared in head.shared.values()}
    uncopied |= {id(matrix): nn.Parameter(matrix.detach()) for matrix in head.parameters() if matrix.dim() == 2}
    return copy.deepcopy(head, uncopied)


class HeadDrafter(Drafter):
    """A drafter that runs a head. It is asked only in rounds with a `budget.depth`, and before any other drafter."""

    def __init__(self, context: DraftContext, head: PreparedHead) -> None:
        super().__init__(context)
        self.head = head
        self.taps = head.arch.taps
