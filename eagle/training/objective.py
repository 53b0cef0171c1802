"""A head's loss on a batch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from eagle.attention import upload
from eagle.backends.fallback import TOLERANCE, attempt, check_close
from eagle.backends.training import CompiledUnroll, linear, speed_up_linear_layers
from eagle.errors import UserError
from eagle.methods import Head, PackedBatch
from eagle.target import Target
from eagle.training.losses import LOSSES, Loss
from eagle.training.recipe import Recipe

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}  # that one matrix product makes
BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**27}  # that the losses then work on at once, within a CPU's cache
GRADIENT_STRIDE = 7  # every so many gradients are compared with the compiled ones


class Objective(nn.Module):
    """The head with its loss. `dtype` is that of the matrix products; weights and losses stay fp32."""

    def __init__(
        self,
        head: Head,
        target: Target,
        recipe: Recipe,
        dtype: torch.dtype,
        known_losses: Mapping[str, Loss] = LOSSES.entries,
    ) -> None:
        super().__init__()
        self.head = head
        self.target = target
        self.recipe = recipe
        self.dtype = dtype
        self.steps = recipe.unroll  # how far to unroll now
        self._losses = {name: known_losses[name] for name in recipe.losses}

        if head.arch.own_output:
            head.lm_head.requires_grad_(recipe.train_output)
        if head.arch.own_embedding:
            head.embed_tokens.requires_grad_(head.arch.narrow)
        if dtype == torch.float32 and target.device.type == "cpu":
            speed_up_linear_layers(head)
        weight, bias = target.output_weights(
            head.target_ids() if head.arch.draft_vocab_size < target.vocab_size else None
        )
        self._teacher_layer = (weight.to(dtype), bias.to(dtype) if bias.any() else None)
        self._unroll: Callable[[PackedBatch, int], Tensor] = head.unroll
        self._compiled_loss: Callable[..., Tensor] | None = None

    def compile_step(self, batch: PackedBatch) -> None:
        """Fuse the arithmetic between the matrix products, if that gives the same gradients on this batch."""
        expected = self._gradients(batch)
        with attempt("Training", "compiled layers and losses") as undo:
            undo.callback(vars(self).update, _unroll=self._unroll, _compiled_loss=None)
            self._unroll = CompiledUnroll(self.head, self.dtype).run
            self._compiled_loss = torch.compile(type(self)._block_loss, dynamic=True)
            check_close(self._gradients(batch), expected, TOLERANCE[self.dtype])

    def _gradients(self, batch: PackedBatch) -> Tensor:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(self(batch), trained, materialize_grads=True)
        return torch.cat([gradient.flatten()[::GRADIENT_STRIDE] for gradient in gradients])

    def forward(self, batch: PackedBatch, seed: int = 0) -> Tensor:
        """The loss, summed over supervised tokens and weighted over steps."""
        if self.recipe.noise:
            batch = replace(batch, features=batch.features + self._noise(batch, seed))
        outputs, exists = self._predictions(batch, self.steps)
        step_weights = upload(self.recipe.step_weights[: self.steps], exists.device).float()
        weights = exists * step_weights[:, None]
        final = batch.final[batch.labelled]

        loss = weights.new_zeros(())
        if self._losses_on("tokens"):
            loss = self._token_loss(outputs, final, weights)
        for name in self._losses_on("features"):
            loss = loss + (self._weighted_loss(name, outputs.float(), final.float()) * weights).sum()
        return loss

    @torch.no_grad()
    def correct(self, batch: PackedBatch, steps: int) -> Tensor:
        """[steps, M]: whether a chain gets as far as each labelled token at each step, and drafts it rightly."""
        self.head.eval()
        outputs, exists = self._predictions(batch, steps)
        self.head.train()
        weight, bias = self._output_layer()
        labels = batch.tokens[batch.labelled]
        is_right = torch.zeros_like(exists)
        for step in range(steps):  # most chains break early, and need no logits after that
            is_reached = exists[step] & is_right[step - 1].roll(1) if step else exists[0]
            (reached,) = is_reached.nonzero(as_tuple=True)
            live = outputs[step, reached][None].to(self.dtype)
            choices = [linear(live[0, chunk], weight, bias).argmax(-1) for chunk in self._chunks(live, CHUNK_LOGITS)]
            is_right[step, reached] = self.head.target_ids()[torch.cat(choices)] == labels[reached]
        return is_right

    def _predictions(self, batch: PackedBatch, steps: int) -> tuple[Tensor, Tensor]:
        """The outputs [steps, M, width] that predict each labelled token, and which of them exist [steps, M]."""
        batch = replace(batch, features=batch.features.to(self.head.dtype))
        with torch.autocast(self.head.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = (self._unroll if torch.is_grad_enabled() else self.head.unroll)(batch, steps)
        starts, exists = batch.draft_starts(steps)
        indices = starts + torch.arange(steps, device=starts.device)[:, None] * outputs.shape[1]
        return outputs.flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape), exists

    def _token_loss(self, outputs: Tensor, final: Tensor, weights: Tensor) -> Tensor:
        """Each chunk of logits is differentiated at once, so that none is kept for the backward pass."""
        weight, bias = self._output_layer()
        value = weights.new_zeros(())
        output_grad = torch.empty_like(outputs)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if self.recipe.train_output else None
        for chunk in self._chunks(outputs, CHUNK_LOGITS):
            hidden = outputs[:, chunk].detach().to(self.dtype).contiguous()
            logits = linear(hidden, weight, bias)
            teacher_logits = linear(final[chunk].to(self.dtype), *self._teacher_layer)
            logit_grad = logits  # each block of logits is overwritten with its gradient
            for block in self._chunks(hidden, BLOCK_LOGITS):
                loss, logit_grad[:, block] = self._loss_and_gradient(
                    logits[:, block], teacher_logits[block], weights[:, chunk][:, block]
                )
                value += loss
            output_grad[:, chunk] = linear(logit_grad, weight.T)
            if weight_grad is not None:
                weight_grad += linear(hidden.flatten(0, 1).T, logit_grad.flatten(0, 1).T).T

        # The gradients were computed chunk by chunk above. Add a zero-valued term so that backward() delivers them.
        surrogate = (outputs * output_grad).sum(dtype=torch.float32)
        if weight_grad is not None:
            surrogate = surrogate + (self.head.lm_head.weight * weight_grad).sum()
        return value + (surrogate - surrogate.detach())

    @torch.enable_grad()
    def _loss_and_gradient(self, logits: Tensor, teacher_logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted token losses of logits [steps, m, Vd] against the teacher's [m, Vd], and their gradient."""
        logits = logits.contiguous().detach().requires_grad_()
        loss = (self._compiled_loss or type(self)._block_loss)(self, logits, teacher_logits, weights.contiguous())
        (gradient,) = torch.autograd.grad(loss, logits)
        return loss.detach(), gradient

    def _block_loss(self, logits: Tensor, teacher_logits: Tensor, weights: Tensor) -> Tensor:
        log_q = (logits.float() if self.head.arch.own_output else self.target.finish_logits(logits)).log_softmax(-1)
        p = self.target.finish_logits(teacher_logits).softmax(-1)
        per_token = sum(self._weighted_loss(name, log_q, p) for name in self._losses_on("tokens"))
        return (per_token * weights).sum()

    def _losses_on(self, inputs: str) -> list[str]:
        return [name for name, loss in self._losses.items() if loss.on == inputs]

    def _weighted_loss(self, name: str, prediction: Tensor, teacher: Tensor) -> Tensor:
        per_token = self._losses[name].function(prediction, teacher)
        if per_token.shape != prediction.shape[:2]:  # a mean would broadcast, and train on tokens that do not exist
            raise UserError(
                f"the loss {name} must return one value for each step and token, {list(prediction.shape[:2])}, "
                f"but returned the shape {list(per_token.shape)}"
            )
        return self.recipe.losses[name] * per_token

    def _output_layer(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias that turn the head's output into logits."""
        if self.head.arch.own_output:
            return self.head.lm_head.weight.detach().to(self.dtype), None
        return self._teacher_layer

    def _chunks(self, outputs: Tensor, max_logits: dict[str, int]) -> Iterator[slice]:
        """Slices of the tokens of `outputs` [steps, tokens, width], each with at most so many logits."""
        steps, tokens, _ = outputs.shape
        size = max(1, max_logits[outputs.device.type] // (steps * self.head.arch.draft_vocab_size))
        return (slice(start, start + size) for start in range(0, max(tokens, 1), size))

    def _noise(self, batch: PackedBatch, seed: int) -> Tensor:
        """Uniform input noise as EAGLE-1 has it, which is smaller in longer samples."""
        device = batch.features.device
        sizes = torch.tensor(batch.bounds, device=device).diff()
        uniform = torch.rand(batch.features.shape, generator=torch.Generator(device).manual_seed(seed), device=device)
        return (uniform - 0.5) * self.recipe.noise * 512 / (sizes + 1).repeat_interleave(sizes)[:, None]
