"""Gumbel noise as a pure function of a seed, a position and a token.

`gumbel_of_int32` and `mix` use only operators and methods that the CPU kernels' vectors have too, and Numba compiles
them as they stand.
"""

import math

from torch import Tensor


def add_noise(logits: Tensor, floor: Tensor, tokens: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """This is `sampling.perturb`."""
    noise = gumbel(seeds, positions, tokens) * (seeds >= 0)
    return (logits + noise).masked_fill(logits < floor, -math.inf)


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Standard Gumbel noise for each (seed, position, token), broadcast together."""
    return gumbel_of_int32(seeds.int(), positions.int(), tokens.int())


def gumbel_of_int32(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    key = mix(seeds + mix(positions + 1))
    bits = mix(key ^ mix(tokens ^ -1)) & 0x7FFFFFFF
    # Large noise comes from small uniforms, where floats keep all 31 bits, so rare tokens keep their odds.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp_max(1 - 2.0**-24)
    exponential = uniform.neg().log1p().neg()
    return exponential.log().neg()


def mix(x: Tensor) -> Tensor:
    """A bijection on int32 in which every input bit affects every output bit. The constants are MurmurHash3's."""
    x = (x ^ (x >> 16) & 0xFFFF) * -2048144789
    x = (x ^ (x >> 13) & 0x7FFFF) * -1028477387
    return x ^ (x >> 16) & 0xFFFF
