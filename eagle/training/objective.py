"""The unroll and its loss."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from eagle.attention import UnrollAttention, upload
from eagle.heads import Head
from eagle.target import Target
from eagle.training.batches import Packed
from eagle.training.losses import FEATURE_LOSSES, TOKEN_LOSSES
from eagle.training.products import linear, speed_up_products
from eagle.training.recipe import Recipe

# Logits made by one matrix product, and logits that the losses then work on at once, in a CPU's cache.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**25}
BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**25}


def unroll(head: Head, batch: Packed, features: Tensor, steps: int, dense: bool = False) -> Tensor:
    """[steps, N, width]: the head's output at each depth of a chain drafted from every row, tokens forced."""
    attend = UnrollAttention(head.specs(head.dtype), batch.bounds, dense)
    state, outputs = head.fuse(features.to(head.dtype))[None], []
    for step in range(steps):
        # A token rolled in from the next sample reaches only steps that are not supervised.
        state, output = head(state, batch.tokens.roll(-step)[None], batch.positions[None] + step, attend)
        outputs.append(output)
    return torch.cat(outputs)


class Objective(nn.Module):
    """The head with its loss. `dtype` is that of the matrix products; weights and losses stay fp32."""

    def __init__(self, head: Head, target: Target, recipe: Recipe, dtype: torch.dtype) -> None:
        super().__init__()
        self.head, self.target, self.recipe, self.dtype = head, target, recipe, dtype
        self.steps = recipe.unroll  # how far to unroll now
        head.requires_grad_(True)
        if head.arch.own_output:
            head.lm_head.requires_grad_(recipe.train_output)
        if head.arch.own_embedding:
            head.embed_tokens.requires_grad_(head.arch.narrow)
        if dtype == torch.float32 and target.device.type == "cpu":
            speed_up_products(head)
        weight, bias = target.output_weights()
        kept = head.target_ids() if head.arch.draft_vocab_size < len(weight) else slice(None)
        self._teacher = weight[kept].to(dtype), bias[kept].to(dtype) if bias.any() else None

    def forward(self, batch: Packed, seed: int = 0) -> Tensor:
        """The loss, summed over supervised tokens and weighted over steps."""
        recipe, features = self.recipe, batch.features
        if recipe.noise:
            features = features + self._noise(batch, seed)
        outputs, exists = self._predictions(batch, features, self.steps)
        weights = exists * upload(recipe.step_weights[: self.steps], exists.device).float()[:, None]
        final = batch.final[batch.labelled]
        loss = weights.new_zeros(())
        if recipe.losses.keys() & TOKEN_LOSSES:
            loss = self._token_loss(outputs, final, weights)
        for name in sorted(recipe.losses.keys() & FEATURE_LOSSES):
            loss = loss + recipe.losses[name] * (FEATURE_LOSSES[name](outputs.float(), final.float()) * weights).sum()
        return loss

    @torch.no_grad()
    def correct(self, batch: Packed, steps: int) -> Tensor:
        """[steps, M]: whether a chain gets as far as each labelled token at each step, and drafts it rightly."""
        outputs, exists = self._predictions(batch, batch.features, steps)
        weight, bias = self._output_layer()
        labels, right = batch.tokens[batch.labelled], torch.zeros_like(exists)
        for step in range(steps):  # most chains break early, and need no logits after that
            (reached,) = (exists[step] & right[step - 1].roll(1) if step else exists[0]).nonzero(as_tuple=True)
            live = outputs[step, reached][None].to(self.dtype)
            choices = [linear(live[0, rows], weight, bias).argmax(-1) for rows in self._chunks(live, CHUNK_LOGITS)]
            right[step, reached] = self.head.target_ids()[torch.cat(choices)] == labels[reached]
        return right

    def _predictions(self, batch: Packed, features: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """[steps, M, width]: the outputs that predict each labelled token; and which of them exist."""
        with torch.autocast(features.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = unroll(self.head, batch, features, steps)
        rows, exists = batch.drafts(steps)
        rows = rows + torch.arange(steps, device=rows.device)[:, None] * outputs.shape[1]
        return outputs.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape), exists

    def _token_loss(self, outputs: Tensor, final: Tensor, weights: Tensor) -> Tensor:
        """Chunk by chunk, each differentiated at once, so that no logits are kept for the backward pass."""
        weight, bias = self._output_layer()
        value, grad = weights.new_zeros(()), torch.empty_like(outputs)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if self.recipe.train_output else None
        for rows in self._chunks(outputs, CHUNK_LOGITS):
            chunk = outputs[:, rows].detach().to(self.dtype).contiguous()
            logits, teacher = linear(chunk, weight, bias), linear(final[rows].to(self.dtype), *self._teacher)
            for block in self._chunks(chunk, BLOCK_LOGITS):  # each block of logits is replaced by its gradient
                loss, logits[:, block] = self._differentiate(
                    logits[:, block], teacher[block], weights[:, rows][:, block]
                )
                value += loss
            grad[:, rows] = linear(logits, weight.T)
            if weight_grad is not None:
                weight_grad += linear(chunk.flatten(0, 1).T, logits.flatten(0, 1).T).T
        # A term that is worth nothing and has these gradients hands them to autograd.
        carrier = (outputs * grad).sum(dtype=torch.float32)
        if weight_grad is not None:
            carrier = carrier + (self.head.lm_head.weight * weight_grad).sum()
        return value + (carrier - carrier.detach())

    @torch.enable_grad()
    def _differentiate(self, logits: Tensor, teacher: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted token losses of logits [steps, m, Vd] against the teacher's [m, Vd], and their gradient."""
        logits = logits.detach().float().requires_grad_()
        log_q = (logits if self.head.arch.own_output else self.target.finish_logits(logits)).log_softmax(-1)
        p = self.target.finish_logits(teacher).softmax(-1)
        terms = (
            share * TOKEN_LOSSES[name](log_q, p) for name, share in self.recipe.losses.items() if name in TOKEN_LOSSES
        )
        loss = (sum(terms) * weights).sum()
        return loss.detach(), torch.autograd.grad(loss, logits)[0]

    def _output_layer(self) -> tuple[Tensor, Tensor | None]:
        return (self.head.lm_head.weight.detach().to(self.dtype), None) if self.head.arch.own_output else self._teacher

    def _chunks(self, outputs: Tensor, most_logits: dict[str, int]) -> Iterator[slice]:
        steps, count, _ = outputs.shape
        size = max(1, most_logits[outputs.device.type] // (steps * self.head.arch.draft_vocab_size))
        return (slice(start, start + size) for start in range(0, max(count, 1), size))

    def _noise(self, batch: Packed, seed: int) -> Tensor:
        """EAGLE-1's input noise, which is smaller in longer samples."""
        device = batch.features.device
        sizes = torch.tensor(batch.bounds, device=device).diff()
        uniform = torch.rand(batch.features.shape, generator=torch.Generator(device).manual_seed(seed), device=device)
        return (uniform - 0.5) * self.recipe.noise * 512 / (sizes + 1).repeat_interleave(sizes)[:, None]
