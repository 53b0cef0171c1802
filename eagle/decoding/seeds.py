"""Independent streams of randomness from one seed."""

import hashlib
from typing import Any


def derive_seed(*parts: Any) -> int:
    """An independent 31-bit seed for each combination of parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
