"""What a target is: digests of its weights, tokenizer and chat template. docs/targets.md has the definition."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

# Saved files hold digests that were made with these values, so none of them may change.
RUNS, RUN_LENGTH = 8, 2048  # what is read of a larger tensor: so many evenly spaced runs of values
ROUNDINGS = {"bfloat16": torch.bfloat16, "float16": torch.float16}
PROBE_TEXT = "The 1234 naïve  foxes didn't\n\tjump: def f(x): return 日本語"
ROTARY_KEYS = ("rope_type", "rope_theta", "factor")

# How far arithmetic in each dtype can move a fingerprint.
FINGERPRINT_TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 0.0002}
FINGERPRINT_ROUNDING = 5.1e-4  # each value has three decimals


@dataclass(frozen=True)
class Identity:
    """Two targets have the same weights if either rounding of them has the same digest.

    A copy saved in 16 bits is one of those roundings, so it passes for its original, while a fine-tune moves
    some of the sampled values to another 16-bit number in both.
    """

    weights: dict[str, str]  # by the dtype that they were rounded to
    tokenizer: str
    template: str
    rotary: str

    @classmethod
    def of(
        cls, tensors: Iterable[tuple[str, Tensor]], tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> "Identity":
        vocabulary = sorted(tokenizer.get_vocab().items())
        probe = tokenizer.encode(PROBE_TEXT, verbose=False)
        rotary = rotary_settings(config.get_text_config())
        return cls(
            weights=weight_digests(tensors),
            tokenizer=_digest([vocabulary, probe, tokenizer.eos_token_id]),
            template=_digest(tokenizer.chat_template or None),
            rotary=_digest([_as_float(rotary.get(key)) for key in ROTARY_KEYS]),
        )

    def differences(self, other: "Identity") -> list[str]:
        """Each way in which this target is not the other, to follow "it has"."""
        differs = {
            "other weights": not same_weights(self.weights, other.weights),
            "another tokenizer": self.tokenizer != other.tokenizer,
            "another chat template": self.template != other.template,
            "other rotary settings": self.rotary != other.rotary,
        }
        return [name for name, found in differs.items() if found]


def weight_digests(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """The digest of each rounding. Order, prefixes of names and tied copies do not count; layer numbers do."""
    digests: dict[str, set[str]] = {name: set() for name in ROUNDINGS}
    for name, sample in _samples(tensors):
        place = " ".join(re.findall(r"\.(\d+)\.", name)).encode()
        for rounding, dtype in ROUNDINGS.items():
            values = sample.to(dtype).view(torch.uint8).numpy().tobytes()
            digests[rounding].add(hashlib.sha256(place + values).hexdigest())
    return {rounding: _digest(sorted(found)) for rounding, found in digests.items()}


def same_weights(first: dict[str, str], second: dict[str, str]) -> bool:
    return bool(first.items() & second.items())


def same_fingerprint(recorded: Sequence[float], found: Sequence[float], dtype: torch.dtype) -> bool:
    """For files without an identity: whether two fingerprints differ by no more than arithmetic explains.

    `found` was computed in `dtype`. The dtype of `recorded` shows in its values, which that dtype can represent.
    """
    if len(recorded) != len(found):
        return False
    old, new = torch.tensor(recorded), torch.tensor(found)
    possible = [each for each in FINGERPRINT_TOLERANCE if (old.to(each) - old).abs().max() <= FINGERPRINT_ROUNDING]
    tolerance = max(FINGERPRINT_TOLERANCE[each] for each in (dtype, *possible))
    rounding = 2 * FINGERPRINT_ROUNDING * len(old) ** 0.5
    return bool((old - new).norm() <= tolerance * old.norm() + rounding)


def rotary_settings(config: Any) -> dict[str, Any]:
    """The rotary parameters, of the full-attention layers where layers differ; empty without rotary."""
    rotary = getattr(config, "rope_parameters", None) or {}
    return dict(rotary.get("full_attention", rotary) or {})


def _samples(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        # Older checkpoints also hold constants, which saving again drops: attention masks and rotary frequencies.
        if tensor.dim() not in (1, 2, 3) or not tensor.is_floating_point() or name.endswith("inv_freq"):
            continue
        values = tensor.detach().flatten()
        if len(values) > RUNS * RUN_LENGTH:
            starts = (run * (len(values) - RUN_LENGTH) // (RUNS - 1) for run in range(RUNS))
            values = torch.cat([values[start : start + RUN_LENGTH] for start in starts])
        yield name, values.cpu()


def _as_float(value: Any) -> Any:
    """A config may write 10000 or 10000.0."""
    return float(value) if isinstance(value, int) else value


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
