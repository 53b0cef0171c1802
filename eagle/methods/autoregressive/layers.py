"""The decoder layer that autoregressive heads are made of."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

from eagle.attention import Attend
from eagle.methods.autoregressive.architecture import TransformerArchitecture

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each [1, N, head_dim]


def norm(arch: TransformerArchitecture, width: int | None = None, present: bool = True) -> nn.Module:
    return LlamaRMSNorm(width or arch.hidden_size, arch.norm_eps) if present else nn.Identity()


class SelfAttention(nn.Module):
    def __init__(self, arch: TransformerArchitecture, input_size: int) -> None:
        super().__init__()
        self.head_dim = arch.head_dim
        self.q_proj = nn.Linear(input_size, arch.heads * arch.head_dim, arch.qkv_bias)
        self.k_proj = nn.Linear(input_size, arch.kv_heads * arch.head_dim, arch.qkv_bias)
        self.v_proj = nn.Linear(input_size, arch.kv_heads * arch.head_dim, arch.qkv_bias)
        self.o_proj = nn.Linear(arch.heads * arch.head_dim, arch.hidden_size, bias=False)
        self.q_norm = norm(arch, arch.head_dim, arch.qk_norm)
        self.k_norm = norm(arch, arch.head_dim, arch.qk_norm)

    def forward(self, x: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        query = self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim)))
        key = self.k_norm(self.k_proj(x).unflatten(-1, (-1, self.head_dim)))
        value = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        query, key = apply_rotary_pos_emb(query, key, *rotary, unsqueeze_dim=2)
        return self.o_proj(attend(query, key, value).flatten(-2))


class Layer(nn.Module):
    """A Llama layer. Each head's first layer differs from it only in what its attention reads."""

    def __init__(self, arch: TransformerArchitecture, input_norm: bool = True, input_size: int | None = None) -> None:
        super().__init__()
        self.input_layernorm = norm(arch, present=input_norm)
        self.self_attn = SelfAttention(arch, input_size or arch.hidden_size)
        self.post_attention_layernorm = norm(arch)
        self.mlp = LlamaMLP(arch.llama_config())
        self.checkpointing = False

    def forward(self, state: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        return self.feed_forward(state + self.self_attn(self.input_layernorm(state), rotary, attend))

    def feed_forward(self, state: Tensor) -> Tensor:
        normed = self.post_attention_layernorm(state)
        # Only the MLP is recomputed: it holds most activations, and `attend` must not be called twice.
        if self.checkpointing and torch.is_grad_enabled():
            return state + checkpoint(self.mlp, normed, use_reentrant=False)
        return state + self.mlp(normed)
