"""A Medusa-style head as a plug-in (arXiv 2401.10774). docs/plugins.md walks through it.

drafthead demo plugins=[experiments.medusa] head.kind=medusa head.options.depth=3 out=runs/medusa
"""

from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from eagle import HeadConfig, register_head
from eagle.decoding import DraftBudget, DraftContext, Sequence, Tree, grow_tree
from eagle.methods import Architecture, DefaultRecipe, Head, HeadDrafter, PackedBatch, Pass, PreparedHead


class MedusaDrafter(HeadDrafter):
    """One pass of the head gives the logits of every level, so it needs no cache of its own."""

    graph_safe = True

    def __init__(self, context: DraftContext, head: PreparedHead) -> None:
        super().__init__(context, head)
        self.last_feature: dict[Sequence, Tensor] = {}

    def observe(self, sequence: Sequence, features: Tensor) -> None:
        self.last_feature[sequence] = features[-1].clone()

    def prepare(self, sequences: list[Sequence], budget: DraftBudget) -> Tensor:
        features = torch.stack([self.last_feature[sequence] for sequence in sequences])
        padding = budget.graph.batch_size - len(sequences) if budget.graph else 0
        return F.pad(features, (0, 0, 0, padding))

    def propose(self, inputs: Tensor, tree: Tree, budget: DraftBudget) -> Tree:
        outputs = self.head.run("draft", inputs[None], tree.tokens.T)  # one [1, B, H] for each level

        def logits(depth: int, *_: Tensor) -> Tensor:
            return self.head.logits(outputs[depth]).transpose(0, 1)  # the same under every parent

        return grow_tree(tree, budget, self.head.vocabulary, logits(0), logits)

    def finish(self, sequence: Sequence) -> None:
        self.last_feature.pop(sequence, None)


@register_head("medusa")
class Medusa(Head):
    """Block k predicts the token k + 1 places after the latest, from that token and the state that chose it."""

    options: ClassVar[dict[str, Any]] = {"depth": 3}
    recipe = DefaultRecipe(unroll=8, learning_rate_scale=2.0)  # an unroll is cut to `max_depth`
    drafter_type = MedusaDrafter

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        width = arch.hidden_size
        self.blocks = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(arch.options["depth"]))
        for parameter in self.blocks.parameters():
            nn.init.zeros_(parameter)  # each block starts as the identity

    @classmethod
    def architecture(cls, settings: HeadConfig, target: PreTrainedConfig) -> Architecture:
        return replace(super().architecture(settings, target), max_depth=settings.options["depth"])

    def forward(self, features: Tensor, tokens: Tensor) -> list[Tensor]:
        """features [..., H] and tokens [...] -> each block's output [..., H], for the target's output layer."""
        embedded = self.embed(tokens)
        both = torch.cat([F.layer_norm(part, part.shape[-1:]) for part in (features, embedded)], -1)
        return [features + F.silu(block(both)) for block in self.blocks]

    def unroll(self, batch: PackedBatch, steps: int) -> Tensor:
        return torch.stack(self(batch.features, batch.tokens)[:steps])

    def passes(self) -> dict[str, Pass]:
        def examples(count: int) -> list[Tensor]:
            tokens = torch.arange(count, device=self.device) % self.arch.vocab_size
            return [self.example(count, self.arch.hidden_size), tokens[None]]

        return {"draft": Pass(lambda _, features, tokens: self(features, tokens), examples)}
