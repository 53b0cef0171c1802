"""The base class of every head."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from eagle.attention import LayerSpec
from eagle.backends import Pass
from eagle.config import HeadConfig, TrainConfig
from eagle.methods.architecture import Architecture
from eagle.methods.batch import PackedBatch
from eagle.methods.vocabulary import most_frequent
from eagle.target import Target

if TYPE_CHECKING:
    from eagle.methods.prepared import HeadDrafter

log = logging.getLogger(__name__)

SampleBatch = Callable[[int], PackedBatch]  # a number of tokens -> a batch of about so many from the training data


@dataclass(frozen=True)
class DefaultRecipe:
    """A method's defaults for the `train` settings of the same names."""

    unroll: int = 2
    losses: dict[str, float] = field(default_factory=lambda: {"soft_ce": 1.0})
    noise: float = 0.0
    learning_rate_scale: float = 1.0  # times 1 / width


class Head(nn.Module):
    """A module that predicts later tokens from the target's features. A subclass needs `unroll` and `drafter_type`.

    The modules in `shared` are the target's own. They are not submodules, so they are never copied, trained, cast or
    saved.
    """

    settings: ClassVar[tuple[str, ...]] = ()  # the `head` settings that it reads; any other is refused
    options: ClassVar[dict[str, Any]] = {}  # its own settings, `head.options.NAME`, with their defaults
    recipe: ClassVar[DefaultRecipe] = DefaultRecipe()
    architecture_type: ClassVar[type[Architecture]] = Architecture
    drafter_type: ClassVar[type["HeadDrafter"]]
    # Whether its output stands for the target's final state even when it carries a copy of the output layer.
    predicts_final_state: ClassVar[bool] = False

    d2t: Tensor  # draft id j stands for target id j + d2t[j]
    _dtype_marker: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.shared: dict[str, nn.Module] = {}
        self.trained_length: int | None = None
        self.frequent_tokens: Tensor | None = None  # in its training data, if it has the whole vocabulary
        if arch.own_embedding:
            self.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        if arch.own_output:
            self.lm_head = nn.Linear(self.output_size(arch), arch.draft_vocab_size, bias=False)
        offsets = torch.zeros(arch.draft_vocab_size, dtype=torch.long)
        is_saved = "draft_vocab_size" in self.settings or arch.draft_vocab_size < arch.vocab_size
        self.register_buffer("d2t", offsets, persistent=is_saved)
        self.register_buffer("_dtype_marker", torch.zeros(()), persistent=False)  # packing may leave no parameter

    @classmethod
    def architecture(cls, settings: HeadConfig, target: PreTrainedConfig) -> Architecture:
        """By default a head has the target's width, reads its final state, and uses its embedding and output layer."""
        return Architecture(
            kind=settings.kind,
            hidden_size=target.hidden_size,
            target_hidden_size=target.hidden_size,
            vocab_size=target.vocab_size,
            draft_vocab_size=target.vocab_size,
            taps=(target.num_hidden_layers,),
            options=settings.options,
        )

    @classmethod
    def output_size(cls, arch: Architecture) -> int:
        """The width of what the output layer reads."""
        return arch.hidden_size if arch.own_output else arch.target_hidden_size

    @torch.no_grad()
    def initialise(self, target: Target, token_counts: Tensor, train: TrainConfig, sample: SampleBatch | None) -> None:
        """Give a new head its start. `token_counts` [V] says how often each token is supervised."""
        arch = self.arch
        kept = most_frequent(token_counts, arch.draft_vocab_size).to(target.device)
        self.d2t.copy_(kept - torch.arange(len(kept), device=target.device))
        if arch.own_embedding:
            self.embed_tokens.weight.copy_(_narrowed(target.embedding_table().float(), arch.hidden_size))
        if arch.own_output and not train.random_output:
            weight, _ = target.output_weights(kept)
            self.lm_head.weight.copy_(_narrowed(weight.float(), self.output_size(arch)))

    def unroll(self, batch: PackedBatch, steps: int) -> Tensor:
        """The training forward pass: [steps, N, output size]. Entry [k, i] predicts `batch.tokens[i + k + 1]`."""
        raise NotImplementedError

    def passes(self) -> dict[str, Pass]:
        """The ways in which its drafter runs it. The backend tunes these; anything else runs eagerly."""
        return {}

    def cache_specs(self, window: int | None = None) -> list[LayerSpec]:
        """Its attention layers, for which the engine keeps a cache."""
        return []

    def checkpoint_gradients(self) -> None:
        """Trade time for memory in training, for `train.gradient_checkpointing`."""
        log.warning("head.kind=%s has no gradient checkpointing, and trains without it", self.arch.kind)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype_marker.dtype

    @property
    def device(self) -> torch.device:
        return self._dtype_marker.device

    def attach(self, target: Target) -> None:
        """Borrow from the target whatever this head does not own."""
        if not self.arch.own_embedding:
            self.shared["embed_tokens"] = target.embedding
        if not self.arch.own_output:
            self.shared["lm_head"] = target.output

    def embed(self, tokens: Tensor) -> Tensor:
        embedding = self.embed_tokens if self.arch.own_embedding else self.shared["embed_tokens"]
        return embedding(tokens).to(self.device, self.dtype)

    def logits(self, output: Tensor) -> Tensor:
        """[..., output size] -> [..., draft vocabulary]."""
        output_layer = self.lm_head if self.arch.own_output else self.shared["lm_head"]
        return output_layer(output).to(output.device)

    def target_ids(self) -> Tensor:
        """[draft vocabulary]: the target's id of each draft token, ascending."""
        return torch.arange(len(self.d2t), device=self.device) + self.d2t

    def example(self, tokens: int, width: int) -> Tensor:
        """[1, tokens, width]: fixed random values, as an example input of a `Pass`."""
        values = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(0))
        return values.to(self.device, self.dtype)


def _narrowed(table: Tensor, width: int) -> Tensor:
    """A table's entries [n, H] along the `width` directions that keep the most of what tells them apart."""
    if width == table.shape[1]:
        return table
    return table @ torch.linalg.eigh(table.T.cov()).eigenvectors[:, -width:]
