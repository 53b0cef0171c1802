"""One optimiser step through Accelerate: on one process, under DDP or under DeepSpeed."""

import os
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from torch import Tensor

from eagle.config import TrackerConfig, TrainConfig
from eagle.training.batches import Packed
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
    """bf16 where the hardware has it. Emulated on a CPU, it is a hundred times slower than fp32."""
    if precision != "auto":
        return getattr(torch, precision)
    if launcher_precision() == "bf16":
        return torch.bfloat16
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Optimiser:
    def __init__(self, accelerator: Accelerator, objective: Objective, train: TrainConfig) -> None:
        self.accelerator, self.clip = accelerator, train.clip
        self._deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        matrices, others = list[Tensor](), list[Tensor]()
        for name, parameter in objective.named_parameters():
            if parameter.requires_grad:
                # A table has a row per token, and the rows that no batch uses would only decay.
                table = "embed_tokens" in name or "lm_head" in name
                (matrices if parameter.dim() > 1 and not table else others).append(parameter)
        muon = train.optimiser == "muon"
        groups = [{"params": others, "weight_decay": 0.0}, {"params": matrices, "weight_decay": train.weight_decay}]
        optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups[: 2 - muon], betas=(0.9, 0.95), fused=True)]
        if muon:
            optimisers.append(Muon(matrices, train.weight_decay, objective.dtype))
        if self._deepspeed:
            plugin = accelerator.state.deepspeed_plugin
            if plugin.zero_stage > 2:
                raise ValueError("DeepSpeed ZeRO-3 is not supported; a head is small enough for ZeRO-2")
            plugin.deepspeed_config |= {
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": train.accumulation,
                "gradient_clipping": train.clip,
            }
        self.model, *self._optimisers = accelerator.prepare(objective, *optimisers)
        if self._deepspeed:
            self.model.optimizer.check_grad_overflow = True  # off by default, except in fp16

    def load(self, checkpoint: os.PathLike) -> None:
        """Restore the weights and the optimiser.

        A warm start's checkpoint from 0.2.0 may lack the frozen output layer, which the starting head has supplied.
        """
        strictness = "load_module_strict" if self._deepspeed else "strict"
        self.accelerator.load_state(str(checkpoint), **{strictness: False})

    def step(self, batches: Sequence[Packed], seeds: Sequence[int], scale: float, rate: float) -> tuple[float, bool]:
        """Descend on the sum of all ranks' losses times `scale`.

        Returns this rank's share of that, and whether the weights moved: a non-finite step is dropped whole.
        """
        accelerator, total = self.accelerator, torch.zeros((), device=batches[0].tokens.device)
        for optimiser, factor in zip(self._optimisers, (1, MUON_RATE), strict=False):
            for group in optimiser.param_groups:
                group["lr"] = rate * factor
        for number, (batch, seed) in enumerate(zip(batches, seeds, strict=True), 1):
            accelerator.sync_gradients = last = number == len(batches)
            with nullcontext() if last or self._deepspeed else accelerator.no_sync(self.model):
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
