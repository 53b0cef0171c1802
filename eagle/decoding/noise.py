"""Gumbel noise as a pure function of a seed, a position and a token."""

import hashlib
from typing import Any

from torch import Tensor


def derive_seed(*parts: Any) -> int:
    """An independent 31-bit seed for each combination of parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Standard Gumbel noise for each (seed, position, token), broadcast together."""
    key = _mix(seeds.int() + _mix(positions.int() + 1))
    bits = _mix(key ^ _mix(~tokens.int())) & 0x7FFFFFFF
    # Large noise comes from small uniforms, where floats keep all 31 bits, so rare tokens keep their odds.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    exponential = uniform.neg_().log1p_().neg_()
    return exponential.log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """A bijection on int32 in which every input bit affects every output bit. The constants are MurmurHash3's."""
    x = (x ^ (x >> 16) & 0xFFFF).mul_(-2048144789)
    x = x.bitwise_xor_((x >> 13) & 0x7FFFF).mul_(-1028477387)
    return x.bitwise_xor_((x >> 16) & 0xFFFF)
