"""A head that is made ready for decoding, and the base class of the drafters that run one."""

import copy

from torch import Tensor

from eagle.backends import Pass, Prepared, prepare
from eagle.decoding import DraftContext, Drafter
from eagle.methods.head import Head
from eagle.target import Target


class PreparedHead:
    """A copy of a head in the target's dtype, with the speed passes that suit the target.

    Packed weights are rounded to 16 bits, which can change a draft but never the output.
    """

    def __init__(self, head: Head, target: Target, window: int | None = None) -> None:
        self.target = target
        self.arch = head.arch
        self.max_depth = head.arch.max_depth
        self.drafter_type: type[Drafter] = head.drafter_type

        module = copy.deepcopy(head, {id(shared): shared for shared in head.shared.values()})
        module.to(target.device, target.dtype).eval().requires_grad_(False)
        module.attach(target)
        passes = module.passes()
        if self.arch.own_output:
            width = module.output_size(self.arch)
            passes["logits"] = Pass(
                lambda _, output: [module.logits(output)],
                lambda count: [module.example(count, width)],
                recordable=False,
            )
        else:
            module.shared["lm_head"] = target.decoding_output
        self.module = module
        self.specs = module.cache_specs(window)
        self.vocabulary = module.target_ids()
        self.backend = Prepared("The head", module, passes, self.specs)
        prepare(self.backend, target.prepare(), [module], lossy=True)
        self.run = self.backend.run

    def logits(self, output: Tensor) -> Tensor:
        """[..., output size] -> [..., draft vocabulary] in fp32, as training computed them."""
        logits = self.module.logits(output)
        return logits.float() if self.arch.own_output else self.target.finish_logits(logits)

    def drafter(self, context: DraftContext) -> Drafter:
        return self.module.drafter_type(context, self)


class HeadDrafter(Drafter):
    """A drafter that runs a head. It is asked only in rounds with a `budget.depth`, and before any other drafter."""

    def __init__(self, context: DraftContext, head: PreparedHead) -> None:
        super().__init__(context)
        self.head = head
        self.taps = head.arch.taps
