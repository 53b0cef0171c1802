"""What every head has in common."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from eagle.attention import Attend, LayerSpec
from eagle.heads.architecture import Architecture
from eagle.heads.layers import Rotary
from eagle.target import Target
from eagle.target.identity import weight_digests


class Head(nn.Module):
    """Row i pairs the target's feature i with token i + 1, sits at position i, and predicts token i + 2.

    The modules in `shared` are the target's own. They are not submodules, so they are never copied,
    trained, cast or saved.
    """

    layers: nn.ModuleList
    d2t: Tensor  # draft id j stands for target id j + d2t[j]

    def __init__(self, arch: Architecture, output_size: int) -> None:
        super().__init__()
        self.arch = arch
        # Not a submodule either: a cast to 16 bits would round its frequencies.
        self._rotary = [LlamaRotaryEmbedding(arch.llama_config())]
        self.shared: dict[str, nn.Module] = {}
        self.trained_length: int | None = None
        if arch.own_embedding:
            self.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        if arch.own_output:
            self.lm_head = nn.Linear(output_size, arch.draft_vocab_size, bias=False)
        offsets = torch.zeros(arch.draft_vocab_size, dtype=torch.long)
        self.register_buffer("d2t", offsets, persistent=arch.kind == "eagle3")

    @property
    def dtype(self) -> torch.dtype:
        return next(self.layers.parameters()).dtype

    def attach(self, target: Target) -> None:
        """Borrow from the target whatever this head does not own."""
        self._rotary[0].to(target.device)
        if not self.arch.own_embedding:
            self.shared["embed_tokens"] = target.embedding
        if not self.arch.own_output:
            self.shared["lm_head"] = target.output

    def fuse(self, features: Tensor) -> Tensor:
        """The target's features at `arch.taps` [..., taps * Ht] -> the state that a draft starts from."""
        return features

    def step(self, state: Tensor, embedded: Tensor, rotary: Rotary, attend: Attend) -> tuple[Tensor, Tensor]:
        """One draft level: the next state, and the output that the output layer reads."""
        raise NotImplementedError

    def forward(self, state: Tensor, tokens: Tensor, positions: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        """state [1, N, width], tokens [1, N] and positions [1, N] -> `step`'s results, each [1, N, width]."""
        embedded = self.part("embed_tokens")(tokens).to(state.device, self.dtype)
        return self.step(state, embedded, self._rotary[0](embedded, positions), attend)

    def part(self, name: str) -> nn.Module:
        """The embedding or the output layer, whoever owns it."""
        return self.shared[name] if name in self.shared else getattr(self, name)

    def logits(self, output: Tensor) -> Tensor:
        """[..., draft vocabulary]."""
        return self.part("lm_head")(output).to(output.device)

    def target_ids(self) -> Tensor:
        """[draft vocabulary]: the target's id of each draft token, ascending."""
        return torch.arange(len(self.d2t), device=self.d2t.device) + self.d2t

    def specs(self, dtype: torch.dtype, window: int | None = None) -> list[LayerSpec]:
        arch = self.arch
        scale, window = arch.head_dim**-0.5, window or arch.window
        return [LayerSpec(arch.kv_heads, arch.head_dim, scale, dtype, self.d2t.device, window)] * arch.layers


def head_digest(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Tells one head from another, by the tensors that loading and exporting leave as they are."""
    optional = ("embed_tokens.weight", "lm_head.weight", ".bias")
    return weight_digests((name, tensor) for name, tensor in tensors.items() if not name.endswith(optional))
