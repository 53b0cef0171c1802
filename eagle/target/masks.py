"""Finds each layer's sliding window from the mask that transformers builds for it.

A config cannot be trusted for this: some models ignore its `sliding_window`, and others apply it to some layers only.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from eagle.errors import UserError


class MaskReader:
    """Stands in for transformers' mask builder during a pass over one token.

    It reads the window from each mask's rule, and returns a one-element mask whose value identifies that window. A
    value survives slicing and a move to another device, so `window` can tell which mask a layer was given.
    """

    def __init__(self, context: int) -> None:
        self._context = context
        self._windows: list[int | None] = []

    def build(
        self, mask_function: Callable, dtype: torch.dtype, device: torch.device, use_vmap: bool = False, **_: Any
    ) -> Tensor:
        """A function of transformers' attention-mask interface."""
        window = self._read_window(mask_function, use_vmap, device)
        if window not in self._windows:
            self._windows.append(window)
        return torch.full((1, 1, 1, 1), _marker(self._windows.index(window)), dtype=dtype, device=device)

    def window(self, mask: Any) -> int | None:
        """The window of a layer whose attention received `mask`; None for full causal attention."""
        if mask is None:
            return None
        if isinstance(mask, Tensor) and mask.numel() == 1:
            for index, window in enumerate(self._windows):
                if mask.item() == _marker(index):
                    return window
        raise UserError("its attention takes a mask or bias of the model's own, which tree attention would ignore")

    def _read_window(self, mask_function: Callable, use_vmap: bool, device: torch.device) -> int | None:
        keys = torch.arange(self._context, device=device)

        def visible_from(position: int) -> Tensor:
            """[context]: the keys that a query at this position sees."""
            mask = sdpa_mask(
                batch_size=1,
                q_length=1,
                kv_length=self._context,
                q_offset=position,
                mask_function=mask_function,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            return mask.flatten()

        last = self._context - 1
        window = int(visible_from(last).sum())
        # Chunks look like a window from the last position, but not from where the window starts to slide.
        for position in (0, min(window, last), last // 2, last):
            expected = (keys <= position) & (keys > position - window)
            if not torch.equal(visible_from(position), expected):
                raise UserError("its attention mask is neither causal nor a causal sliding window")
        return window if window < self._context else None


def _marker(index: int) -> int:
    """Never 0 or 1, which a model's own mask for one token would hold."""
    return -1 - index
