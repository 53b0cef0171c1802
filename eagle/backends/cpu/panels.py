"""The layouts in which the product kernels read weights: PANEL outputs at a time, with all their inputs."""

import mmap
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.cpu.tiles import GROUP, GROUP_BYTES, PANEL

CHUNK = 2**19  # weights that are converted at a time, so that no copy of a whole matrix is made
INT8_MAX = 127


def exact_dtype(weight: Tensor) -> torch.dtype:
    """The narrowest dtype that changes none of the weights."""
    if weight.itemsize == 2:
        return weight.dtype
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in _chunks(weight)):
            return dtype
    return torch.float32


def pack_panels(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """weight [outputs, inputs] -> [panels, ...] in `dtype`. Outputs of zeros fill the last panel."""
    outputs, inputs = weight.shape
    size = -(-inputs // GROUP) * GROUP_BYTES if dtype == torch.int8 else inputs * PANEL
    panels = _allocate(-(-outputs // PANEL), size, dtype)
    first = 0
    for rows in _chunks(weight):
        if len(rows) % PANEL:
            rows = F.pad(rows, (0, 0, 0, -len(rows) % PANEL))
        rows = rows.unflatten(0, (-1, PANEL))
        place = panels[first : first + len(rows)]
        if dtype == torch.int8:
            _quantize(rows, place)
        else:
            _lay_out(rows.to(dtype), place)
        first += len(rows)
    return panels


def unpack_panels(panels: Tensor) -> Tensor:
    """The padded weight [outputs, inputs] that the panels stand for, in fp32."""
    if panels.dtype != torch.int8:
        return _gather_up(panels).flatten(0, 1).float()
    integers, scales = _parts_of_groups(panels)
    integers = integers.view(torch.int16).unflatten(-1, (-1, PANEL)).permute(0, 3, 1, 2).contiguous().view(torch.int8)
    scales = _gather_up(scales.flatten(1))
    return (integers * scales[..., None].float()).flatten(2).flatten(0, 1)


def _chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(PANEL * max(1, CHUNK // (PANEL * weight.shape[1])))


def _lay_out(rows: Tensor, place: Tensor) -> None:
    """rows [panels, PANEL, n] -> place [panels, n * PANEL]. In bf16 the two halves of a panel alternate."""
    halves = 2 if rows.dtype == torch.bfloat16 else 1
    by_input = rows.unflatten(1, (halves, -1)).permute(0, 3, 2, 1)
    place.view(by_input.shape).copy_(by_input)


def _gather_up(panels: Tensor) -> Tensor:
    """The inverse of `_lay_out`."""
    halves = 2 if panels.dtype == torch.bfloat16 else 1
    return panels.unflatten(1, (-1, PANEL // halves, halves)).permute(0, 3, 2, 1).flatten(1, 2)


def _quantize(rows: Tensor, place: Tensor) -> None:
    """Round rows [panels, PANEL, inputs] to 8 bits, with a scale for each GROUP of an output's inputs."""
    groups = F.pad(rows.float(), (0, -rows.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    # Rounding a scale to bf16 takes off at most 1 in 256, so the largest weight still rounds to INT8_MAX.
    scales = (groups.abs().amax(-1) / INT8_MAX).clamp(min=1e-30).bfloat16()
    integers = groups.div_(scales[..., None].float()).round_().to(torch.int8).contiguous()
    integer_place, scale_place = _parts_of_groups(place)
    pairs = integers.view(torch.int16).permute(0, 2, 3, 1)
    integer_place.view(torch.int16).view(pairs.shape).copy_(pairs)
    _lay_out(scales, scale_place)


def _parts_of_groups(panels: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the integers [panels, groups, GROUP * PANEL] and of the scales [panels, groups, PANEL]."""
    groups = panels.unflatten(1, (-1, GROUP_BYTES))
    return groups[..., : GROUP * PANEL], groups[..., GROUP * PANEL :].view(torch.bfloat16)


def _allocate(panels: int, size: int, dtype: torch.dtype) -> Tensor:
    """Weights get pages of their own, so that they do not pin the temporaries that lay between them in the heap."""
    pages = mmap.mmap(-1, panels * size * dtype.itemsize, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # a kernel that is built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(panels, size)
