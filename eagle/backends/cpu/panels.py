"""The layouts in which the product kernels read weights: PANEL outputs at a time, with all their inputs.

`tiles.py` says how its loops read them.
"""

import mmap
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.cpu.simd import LANES
from eagle.backends.cpu.tiles import GROUP, PANEL, PLANES, run_inputs

CHUNK = 2**19  # weights that are converted at a time, so that no copy of a whole matrix is made
INT8_MAX = 127
STAGGER = 17 * 64  # bytes by which planes differ within a page, so that they do not compete for the same cache sets


def exact_dtype(weight: Tensor) -> torch.dtype:
    """The narrowest dtype that changes none of the weights."""
    if weight.itemsize == 2:
        return weight.dtype
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in _chunks(weight)):
            return dtype
    return torch.float32


class Panels:
    """weight [outputs, inputs] in `dtype`. Zeros fill the last panel, and the last turn through the planes or group."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        outputs, inputs = weight.shape
        count = -(-outputs // PANEL)
        groups = -(-inputs // GROUP) if dtype == torch.int8 else 0
        inputs += -inputs % (GROUP if groups else PLANES * run_inputs(dtype.itemsize))
        panel_bytes = PANEL * inputs * dtype.itemsize // PLANES  # in each plane
        plane_bytes = count * panel_bytes + (STAGGER - count * panel_bytes) % mmap.PAGESIZE
        memory = _allocate(PLANES * plane_bytes + count * groups * PANEL * 2)
        planes, scales = memory.tensor_split([PLANES * plane_bytes])
        self.planes = planes.view(PLANES, -1)[:, : count * panel_bytes].view(dtype).unflatten(1, (count, -1))
        self.scales = scales.view(torch.bfloat16).view(count, groups, PANEL)

        first = 0
        for rows in _chunks(weight):
            if rows.shape != (len(rows) + -len(rows) % PANEL, inputs):
                rows = F.pad(rows, (0, inputs - rows.shape[1], 0, -len(rows) % PANEL))
            panels = slice(first, first + len(rows) // PANEL)
            first = panels.stop
            if groups:
                rows, scales = _quantize(rows)
                _fill(_scales_by_output(self.scales[panels]), scales)
            _fill(_by_output(self.planes[:, panels]), rows.to(dtype))

    def unpack(self) -> Tensor:
        """The padded weight [outputs, inputs] in fp32."""
        items = _by_output(self.planes).reshape(len(self.scales) * PANEL, -1).contiguous()
        weight = items.view(self.planes.dtype).float()
        if not self.scales.numel():
            return weight
        scales = _scales_by_output(self.scales).reshape(len(weight), -1)
        return weight * scales.float().repeat_interleave(GROUP, 1)


def _chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(PANEL * max(1, CHUNK // (PANEL * weight.shape[1])))


def _by_output(planes: Tensor) -> Tensor:
    """A view of planes [planes, panels, n] whose items are in the order of a weight's. In int8, an item is a pair."""
    run = run_inputs(planes.itemsize)
    if planes.dtype == torch.int8:  # [plane, panel, turn, pair of the run, output]
        return planes.view(torch.int16).unflatten(2, (-1, run // 2, PANEL)).permute(1, 4, 2, 0, 3)
    if planes.dtype == torch.bfloat16:  # [plane, panel, turn, input of the run, lane, half of the panel]
        return planes.unflatten(2, (-1, run, LANES, 2)).permute(1, 5, 4, 2, 0, 3)
    # [plane, panel, turn, input of the run, output]
    return planes.unflatten(2, (-1, run, PANEL)).permute(1, 4, 2, 0, 3)


def _scales_by_output(scales: Tensor) -> Tensor:
    """The same for scales [panels, groups, PANEL], which are in bf16 too."""
    return scales.unflatten(2, (LANES, 2)).permute(0, 3, 2, 1)


def _fill(place: Tensor, rows: Tensor) -> None:
    items = rows.contiguous().view(place.dtype).view(place.shape)
    if place.dtype != torch.bfloat16:
        place.copy_(items)
        return
    for half in range(2):  # in one copy, torch's innermost loop would be over just these two
        place[:, half].copy_(items[:, half])


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """rows [outputs, inputs] -> 8-bit integers, and a scale [outputs, groups] for each GROUP of them."""
    groups = rows.to(torch.float32, copy=True).unflatten(1, (-1, GROUP))
    # Rounding a scale to bf16 takes off at most 1 in 256, so the largest weight still rounds to INT8_MAX.
    scales = (groups.abs().amax(-1) / INT8_MAX).clamp(min=1e-30).bfloat16()
    return groups.div_(scales[..., None].float()).round_().to(torch.int8).flatten(1), scales


def _allocate(size: int) -> Tensor:
    """Bytes in pages of their own, which can be huge ones."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # a kernel that is built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
