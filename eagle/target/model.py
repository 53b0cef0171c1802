"""The target: a stock transformers model that takes its attention from the caller."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from eagle.attention import Attend, CachedAttention, KVCache, causal, choose_kernel, describe_kernel, upload
from eagle.config import TargetConfig
from eagle.target import bridge, packing
from eagle.target.chat import Chat
from eagle.target.check import Reference
from eagle.target.compiling import OpaqueAttention, compile_modules
from eagle.target.identity import Identity, rotary_settings, same_fingerprint
from eagle.target.speed import Speed

log = logging.getLogger(__name__)


class Target:
    """Wraps `model` and takes it over: from here on it runs only through this class.

    A tap b is the residual stream entering layer b, counted from 0. The tap `final`, which equals the
    number of layers, is the last state after the final norm. Both match transformers' `hidden_states[b]`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        settings: TargetConfig | None = None,
        name: str | None = None,
        identity: Identity | None = None,
    ) -> None:
        """`identity` is that of the model's files. Without it, the weights in memory count, as they would be saved."""
        self.identity = identity or Identity.of(
            revert_weight_conversion(model, model.state_dict()).items(), tokenizer, model.config
        )
        self.settings = settings or TargetConfig()
        self.name = name or model.name_or_path or type(model).__name__
        self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config()
        self.device, self.dtype = bridge.input_device(model), model.dtype
        self.stored_dtype: object = self.dtype  # that of its files, where it was loaded from some
        self.kernel = choose_kernel(self.settings.kernel, self.device, self.dtype)
        self.final: int = self.config.num_hidden_layers
        self.max_positions = context_limit(self.config)
        self.end_tokens = end_tokens(model, tokenizer)
        self.chat = Chat(tokenizer, self.end_tokens, self.settings.template_args)
        self.embedding: nn.Module = model.get_input_embeddings()
        self.output: nn.Module = model.get_output_embeddings()
        self.decoding_output = self.output  # the packed twin, once tuned; gradients need `output`
        self.tuning: list[str] | None = None
        self.speed, self._passes = Speed(), dict[tuple[int, ...], Callable[..., Sequence[Tensor]]]()
        try:
            self._decoder = model.get_decoder()
            self._reference = Reference(self)
            with torch.inference_mode():
                self.specs = bridge.connect(model, self.max_positions)
            self.layers = next(
                module
                for module in self._decoder.modules()
                if isinstance(module, nn.ModuleList) and len(module) == self.final
            )
            self._reference.check(self)
        except ValueError as error:
            raise ValueError(f"{self.name} ({type(model).__name__}) cannot be a target: {error}") from error
        self.vocab_size, self.fingerprint = self._reference.vocab_size, self._reference.fingerprint

    @torch.inference_mode()
    def forward(self, tokens: Tensor, attention: CachedAttention, taps: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """tokens [B, S] -> the final state [B, S, H] and the features at `taps` [B, S, len(taps) * H]."""
        # Rows lie end to end: only attention tells them apart, and a tuned pass has one free size.
        # Near the context limit a node can lie past it. Its result is never used.
        positions = attention.positions.clamp(max=self.max_positions - 1)
        final, features = self.recording(tuple(taps))(attention, tokens.reshape(1, -1), positions.view(1, -1))
        return final.view(*tokens.shape, -1), features.view(*tokens.shape, features.shape[-1])

    def recording(self, taps: tuple[int, ...]) -> Callable[..., Sequence[Tensor]]:
        """The pass for these taps: recorded on first use, where that is the tuned path."""
        if taps not in self._passes:
            examples = [torch.zeros(1, 1, dtype=torch.long)] * 2
            self._passes[taps] = self.speed.replayed(partial(self._run, taps), examples, self.specs)
        return self._passes[taps]

    def _run(self, taps: Sequence[int], attend: Attend, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        states: dict[int, Tensor] = {}

        def read(tap: int, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            states[tap] = args[0] if args else kwargs["hidden_states"]

        with ExitStack() as hooks:
            for tap in set(taps) - {self.final}:
                hooks.enter_context(self.layers[tap].register_forward_pre_hook(partial(read, tap), with_kwargs=True))
            states[self.final] = self._decoder(
                tokens, position_ids=positions, use_cache=False, attend=OpaqueAttention(attend)
            )[0]
        # Over several devices, everything comes back to the first, where the head and the trees are.
        final = states[self.final].to(self.device)
        return final, torch.cat([states[tap].to(self.device) for tap in taps], -1) if taps else final[..., :0]

    def prefill(
        self, cache: KVCache, row: int, tokens: Sequence[int], taps: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Append tokens to a cache row. Returns the final state [S, H] and the features [S, len(taps) * H]."""
        attention = CachedAttention(cache, self.kernel, causal(1, len(tokens), self.device), cache.slots(row, 1))
        final, features = self.forward(upload([tokens], self.device), attention, taps)
        cache.advance(row, [len(tokens)])
        return final[0], features[0]

    def logits(self, final: Tensor) -> Tensor:
        return self.finish_logits(self.decoding_output(final).to(self.device))

    def finish_logits(self, logits: Tensor) -> Tensor:
        """The output layer's result in fp32, with the scale or cap that some models apply after it."""
        logits, settings = logits.float(), vars(self.config)
        if scale := settings.get("logit_scale"):
            logits = logits * scale
        if divisor := settings.get("logits_scaling"):
            logits = logits / divisor
        if cap := settings.get("final_logit_softcapping"):
            logits = torch.tanh(logits / cap) * cap
        return logits

    @torch.no_grad()
    def embedding_table(self) -> Tensor:
        """[V, H], as the layers receive it: with the scale that some models apply."""
        return self.embedding(torch.arange(self.config.vocab_size, device=self.device))

    @torch.no_grad()
    def output_weights(self) -> tuple[Tensor, Tensor]:
        """The output layer's weight [V, H] and bias [V], on the target's first device."""
        identity = torch.eye(self.config.hidden_size, dtype=self.dtype, device=self.device)
        bias, weight = self.output(torch.zeros_like(identity[:1])).to(self.device), self.output.weight
        if type(weight) is not nn.Parameter or weight.is_meta or len(weight) != bias.shape[1]:
            # A placeholder under offload, a shard under tensor parallelism: only a call gives the truth.
            weight = torch.cat([self.output(rows).to(self.device) - bias for rows in identity.split(512)]).T
        return weight.detach().to(self.device), bias[0]

    def tune(self) -> None:
        """Apply the speed passes that suit this machine, once, and check the result against the stock model."""
        if self.tuning is not None:
            return
        self.tuning = []

        def run(size: int = 2) -> None:
            self.prefill(KVCache(self.specs), 0, [0] * size)

        speed = Speed.choose(self, run)
        if speed.packed:
            self.tuning += packing.pack_linears(self.layers, run)
            self.decoding_output = packing.fuse([self.output]) if self.device.type == "cpu" else self.output
        self.speed, self._passes = speed, {}
        try:
            run()
        except NotImplementedError as reason:
            log.info("%s runs from Python, which is slower than a recorded pass: %s", self.name, reason)
            self.speed = speed = replace(speed, recorded=False, compiled=bool(self.settings.compile))
        if speed.compiled:
            compile_modules(self.layers, run)
        self.tuning += speed.describe()
        self._reference.check(self)

    def record(self) -> dict[str, Any]:
        """What a store or a head notes of the target that it was made with."""
        return {"target": self.name, "identity": asdict(self.identity), "fingerprint": self.fingerprint}

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        """Each way in which this target is not the one of a `record`. Older records have only the fingerprint."""
        if "identity" in record:
            return self.identity.differences(Identity(**record["identity"]))
        return [] if same_fingerprint(record["fingerprint"], self.fingerprint, self.dtype) else ["other weights"]

    def describe(self) -> dict[str, Any]:
        """What runs, for reports."""
        return {
            "target": self.name,
            "identity": asdict(self.identity),
            "dtype": str(self.dtype).removeprefix("torch."),
            "kernel": describe_kernel(self.kernel, self.specs),
            "tuning": self.tuning or [],
        }


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Those of the generation config, and the tokenizer's: a fine-tune often changes only one of the two."""
    configured = model.generation_config.eos_token_id
    if not isinstance(configured, list | tuple):
        configured = [configured]
    return frozenset(token for token in [*configured, tokenizer.eos_token_id] if token is not None)


def context_limit(config: Any) -> int:
    """How many positions the target handles exactly."""
    limit = getattr(config, "max_position_embeddings", None) or 2**20
    rotary = rotary_settings(config)
    original = rotary.get("original_max_position_embeddings") or limit
    if rotary.get("rope_type") == "yarn":
        limit = max(limit, int(original * (rotary.get("factor") or 1)))
    # Past these lengths a token's result depends on the longest row of its pass, or on a chunked mask.
    if rotary.get("rope_type") == "longrope":
        limit = min(limit, original)
    return min(limit, getattr(config, "attention_chunk_size", None) or limit)
