"""Muon is momentum with each matrix's update orthogonalised. It learns more from each token than AdamW."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of x, x**3 and x**5


class Muon(torch.optim.Optimizer):
    """Unlike torch's Muon, this one computes in a `dtype` of the caller's choice: many CPUs only emulate bf16."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "momentum": 0.9, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every matrix from its gradient. `closure` is ignored."""
        for group in self.param_groups:
            lr = group["lr"]
            momentum = group["momentum"]
            for matrix in group["params"]:
                average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
                average.lerp_(matrix.grad, 1 - momentum)
                nesterov = matrix.grad.lerp(average, momentum)
                update = orthogonalise(nesterov.to(self.dtype))
                matrix.mul_(1 - lr * group["weight_decay"])
                # This scale gives the update about the size of AdamW's, whatever the shape.
                step_size = lr * 0.2 * max(matrix.shape) ** 0.5
                matrix.add_(update, alpha=-step_size)


def orthogonalise(matrix: Tensor, steps: int = 5) -> Tensor:
    """Move every singular value of `matrix` close to 1 by Newton-Schulz iteration, keeping its singular vectors."""
    rows, columns = matrix.shape
    if rows > columns:  # the transpose has the smaller Gram matrix
        return orthogonalise(matrix.T, steps).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(steps):
        gram = matrix @ matrix.T
        higher_terms = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)  # cubic * gram + quintic * gram @ gram
        matrix = torch.addmm(matrix, higher_terms, matrix, beta=linear)  # linear * matrix + higher_terms @ matrix
    return matrix
