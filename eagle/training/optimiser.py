"""One optimiser step through Accelerate: on one process, under DDP or under DeepSpeed."""

import os
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from torch import Tensor

from eagle.backends.training import has_native_bfloat16
from eagle.config import TrackerConfig, TrainConfig
from eagle.errors import UserError
from eagle.methods import PackedBatch
from eagle.training.muon import Muon
from eagle.training.objective import Objective

MUON_RATE = 5.0  # times AdamW's, which still trains the norms, the embedding and the output layer


def uses_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def launcher_precision() -> str:
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()


def start_accelerator(device: torch.device, tracker: TrackerConfig, folder: os.PathLike) -> Accelerator:
    on_cpu = device.type == "cpu"
    return Accelerator(
        cpu=on_cpu and not uses_deepspeed(),
        device_placement=False,
        mixed_precision="no",  # the objective has its own, which keeps weights and losses fp32 under DeepSpeed too
        # On a CPU, DeepSpeed must be told the backend, or every rank silently trains as rank 0.
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if on_cpu and uses_deepspeed() else [],
        log_with=None if tracker.kind == "none" else tracker.kind,
        project_dir=str(folder),
    )


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype of matrix products: bf16 where the hardware or the launcher has it, unless `precision` names one."""
    if precision != "auto":
        return getattr(torch, precision)
    return torch.bfloat16 if launcher_precision() == "bf16" or has_native_bfloat16(device) else torch.float32


def _optimisers(objective: Objective, train: TrainConfig) -> list[torch.optim.Optimizer]:
    """AdamW, and then Muon if that trains the matrices."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in objective.named_parameters():
        if not parameter.requires_grad:
            continue
        # A table has an entry for each token, and the entries that no batch uses would only decay.
        is_table = "embed_tokens" in name or "lm_head" in name
        if parameter.dim() > 1 and not is_table:
            matrices.append(parameter)
        else:
            others.append(parameter)

    groups = [{"params": others, "weight_decay": 0.0}]
    if train.optimiser == "adamw":
        groups.append({"params": matrices, "weight_decay": train.weight_decay})
    optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)]
    if train.optimiser == "muon":
        optimisers.append(Muon(matrices, train.weight_decay, objective.dtype))
    return optimisers


class Optimiser:
    """The objective and its optimisers, as Accelerate has prepared them."""

    def __init__(self, accelerator: Accelerator, objective: Objective, train: TrainConfig) -> None:
        self.accelerator = accelerator
        self.clip = train.clip
        self._deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        if self._deepspeed:
            plugin = accelerator.state.deepspeed_plugin
            if plugin.zero_stage > 2:
                raise UserError("DeepSpeed ZeRO-3 is not supported; a head is small enough for ZeRO-2")
            plugin.deepspeed_config |= {
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": train.accumulation,
                "gradient_clipping": train.clip,
            }
        self.model, *self._optimisers = accelerator.prepare(objective, *_optimisers(objective, train))
        if self._deepspeed:
            self.model.optimizer.check_grad_overflow = True  # off by default, except in fp16

    def load(self, checkpoint: os.PathLike) -> None:
        """Restore the weights and the optimiser.

        A warm start's checkpoint from 0.2.0 may lack the frozen output layer, which the starting head has supplied.
        """
        strictness = "load_module_strict" if self._deepspeed else "strict"
        self.accelerator.load_state(str(checkpoint), **{strictness: False})

    def step(
        self, batches: Sequence[PackedBatch], seeds: Sequence[int], scale: float, rate: float
    ) -> tuple[float, bool]:
        """Descend on the sum of all ranks' losses times `scale`.

        Returns this rank's share of that, and whether the weights moved: a non-finite step is dropped whole.
        """
        accelerator = self.accelerator
        total = torch.zeros((), device=batches[0].tokens.device)
        for optimiser, factor in zip(self._optimisers, (1, MUON_RATE), strict=False):
            for group in optimiser.param_groups:
                group["lr"] = rate * factor
        for number, (batch, seed) in enumerate(zip(batches, seeds, strict=True), 1):
            is_last = number == len(batches)
            accelerator.sync_gradients = is_last
            with nullcontext() if is_last or self._deepspeed else accelerator.no_sync(self.model):
                loss = self.model(batch, seed) * scale
                total += loss.detach()
                # Gradients are averaged over ranks, and by DeepSpeed over accumulated batches too.
                accelerator.backward(loss * accelerator.num_processes * accelerator.gradient_accumulation_steps)
        if self._deepspeed:  # its backward pass has clipped and stepped
            return total.item(), not self.model.optimizer.overflow
        finite = bool(accelerator.clip_grad_norm_(self.model.parameters(), self.clip).isfinite())
        for optimiser in self._optimisers:
            if finite:
                optimiser.step()
            optimiser.zero_grad()
        return total.item(), finite
