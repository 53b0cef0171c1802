"""The target: a stock transformers model that takes its attention from the caller."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from eagle.attention import WARM_BYTES, Attention, AttentionMetadata, CacheSpans, KVCache, Span, upload
from eagle.backends import Pass, Prepared, Tuning, choose_kernels, choose_tuning, fastest_kernel, prepare
from eagle.backends.flash import PAGE_SLOTS
from eagle.backends.stored import StoredLinear
from eagle.config import DecodeConfig, TargetConfig
from eagle.errors import UserError
from eagle.target import bridge
from eagle.target.chat import Chat
from eagle.target.check import Reference, probe_tokens
from eagle.target.identity import Identity, rotary_settings, same_fingerprint

LONG_CHUNK = 8192  # tokens


class Target:
    """Wraps `model` and takes it over: from here on it runs only through this class.

    A tap b is the residual stream entering layer b, counted from 0. The tap `final_tap`, which equals the number of
    layers, is the last state after the final norm. Both match transformers' `hidden_states[b]`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        settings: TargetConfig | None = None,
        name: str | None = None,
        identity: Identity | None = None,
        prepared: bool = False,
    ) -> None:
        """`identity` is that of the model's files. Without it, the weights in memory count, as they would be saved.

        A target that is `prepared` at once is checked on its tuned path, which is quicker.
        """
        if identity is None:
            as_saved = revert_weight_conversion(model, model.state_dict())
            identity = Identity.of(as_saved.items(), tokenizer, model.config)
        self.identity = identity
        self.settings = settings or TargetConfig()
        self.name = name or model.name_or_path or type(model).__name__
        self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config()
        self.device = bridge.input_device(model)
        self.dtype = model.dtype
        self.stored_dtype: object = self.dtype  # that of its files, where it was loaded from some
        self.final_tap: int = self.config.num_hidden_layers
        self.max_positions = context_limit(self.config)
        self.end_tokens = end_tokens(model, tokenizer)
        self.chat = Chat(tokenizer, self.end_tokens, self.settings.template_args)
        self.embedding: nn.Module = model.get_input_embeddings()
        self.output: nn.Module = model.get_output_embeddings()
        # `prepare` may replace the layer in this holder, and leaves `output` as it is for training.
        self.decoding_output = nn.Sequential(self.output)
        self._kernels = choose_kernels(self.settings.kernel, self.device, self.dtype)
        self._wanted_tuning: Tuning | None = None
        self._read_cache: KVCache | None = None
        with self._refusing():
            reference = self._connect()
        if prepared and not self.settings.quantize:
            self.prepare()
        with self._refusing():
            reference.check(self)
        if self.settings.quantize:  # only now, since rounding would blunt the check
            self.prepare()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise UserError(f"{self.name} ({type(self.model).__name__}) cannot be a target: {error}") from error

    def _connect(self) -> Reference:
        """Route the model's attention to ours. Returns the logits that it gave before."""
        reference = Reference(self)
        self.vocab_size = reference.vocab_size
        self.fingerprint = reference.fingerprint
        self._decoder = self.model.get_decoder()
        with torch.inference_mode():
            self.specs, self.layers = bridge.connect(self.model, self.max_positions)
        logits_pass = Pass(lambda _, final: [self.decoding_output(final)], self._example_states, recordable=False)
        tunable = nn.ModuleList([self.layers, self.decoding_output])
        self.backend = Prepared(self.name, tunable, {(): self._pass(()), "logits": logits_pass}, self.specs)
        return reference

    def prepare(self) -> Tuning:
        """Apply the speed passes that suit this machine, once. They replace layers of the model with equal ones.

        Returns the passes that were tried, which its head should get too.
        """
        if self._wanted_tuning is None:
            run = partial(self.backend.run_examples, (), 2)
            kernel = fastest_kernel(self._kernels, self.specs)
            self._wanted_tuning = choose_tuning(self.settings, kernel, self.model, self.device, run)
            prepare(self.backend, self._wanted_tuning, list(self.layers))
        # Only in a recorded pass is a token's result the same in every batch and tree, to the bit that rounding needs.
        if self.settings.quantize and not self.backend.tuning.recorded:
            raise UserError(f"target.quantize=int8 needs recorded passes, which {self.name} cannot have")
        return self._wanted_tuning

    @torch.inference_mode()
    def prepare_taps(self, taps: tuple[int, ...]) -> None:
        """Tune the pass that gives these features, which its first use would otherwise wait for."""
        if taps not in self.backend.passes:
            self.backend.add(taps, self._pass(taps))

    @torch.inference_mode()
    def forward(
        self, tokens: Tensor, cache: KVCache, metadata: AttentionMetadata, taps: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """tokens [...] -> the final state [..., H] and the features at `taps` [..., len(taps) * H]."""
        taps = tuple(taps)
        self.prepare_taps(taps)
        # Near the context limit a node can lie past it. Its result is never used.
        positions = metadata.positions.clamp(max=self.max_positions - 1)
        inputs = tokens.reshape(1, -1), positions.view(1, -1)
        final, features = self.backend.run(taps, *inputs, cache=cache, metadata=metadata)
        return final.view(*tokens.shape, -1), features.view(*tokens.shape, features.shape[-1])

    def read(self, tokens: Sequence[int], taps: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """Run one text through a cache of its own. Returns its last token's final state [H] and all its features."""
        return self.read_all([tokens], taps)

    @torch.inference_mode()
    def read_all(self, texts: Sequence[Sequence[int]], taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The same for several texts, which share passes. Their features lie end to end."""
        # Only flash-attn needs each text on pages of its own, and only our GPU kernel takes a long chunk unmasked.
        kernel = self.backend.tuning.kernel
        alignment = PAGE_SLOTS if kernel == "flash_attn" else 1
        chunk = LONG_CHUNK if kernel == "triton" else DecodeConfig.prefill_chunk
        capacities = [len(text) + -len(text) % alignment for text in texts]
        starts = [0, *accumulate(capacities)]
        bounds = [0, *accumulate(len(text) for text in texts)]
        cache = self._cache_for(starts[-1])
        tokens = upload([token for text in texts for token in text], self.device)

        features = []
        for first in range(0, len(tokens), chunk):
            spans = []
            counts = []
            for index, (begin, end) in enumerate(pairwise(bounds)):
                count = min(end, first + chunk) - max(begin, first)
                if count > 0:
                    spans.append(Span(starts[index], max(first - begin, 0), capacities[index]))
                    counts.append(count)
            metadata = AttentionMetadata.causal(CacheSpans.of(spans, self.device), counts)
            final, chunk_features = self.forward(tokens[first : first + chunk], cache, metadata, taps)
            features.append(chunk_features)
        return final[-1], torch.cat(features)

    def _cache_for(self, tokens: int) -> KVCache:
        """A small one is kept for the next text."""
        if self._read_cache and tokens <= self._read_cache.slots:
            return self._read_cache
        cache = KVCache(self.specs, tokens + -tokens % PAGE_SLOTS)
        if sum(layer.nbytes for layer in cache.layers) <= WARM_BYTES:
            self._read_cache = cache
        return cache

    def _pass(self, taps: tuple[int, ...]) -> Pass:
        return Pass(partial(self._run, taps), self._example_tokens)

    def _example_tokens(self, count: int) -> list[Tensor]:
        positions = torch.arange(count, device=self.device).clamp(max=self.max_positions - 1)
        return [probe_tokens(count, self.config.vocab_size, self.device)[None], positions[None]]

    def _example_states(self, count: int) -> list[Tensor]:
        states = torch.randn(1, count, self.config.hidden_size, generator=torch.Generator().manual_seed(0))
        return [states.to(self.device, self.dtype)]

    def _run(self, taps: Sequence[int], attention: Attention, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        states: dict[int, Tensor] = {}

        def note_input(tap: int, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            states[tap] = args[0] if args else kwargs["hidden_states"]

        with ExitStack() as hooks:
            for tap in set(taps) - {self.final_tap}:
                hook = self.layers[tap].register_forward_pre_hook(partial(note_input, tap), with_kwargs=True)
                hooks.enter_context(hook)
            outputs = self._decoder(tokens, position_ids=positions, use_cache=False, attend=attention)
        # Over several devices, everything comes back to the first, where the head and the trees are.
        final = states[self.final_tap] = outputs[0].to(self.device)
        if not taps:
            return [final, final[..., :0]]
        return [final, torch.cat([states[tap].to(self.device) for tap in taps], -1)]

    def logits(self, final: Tensor) -> Tensor:
        """The final state [..., H] -> [..., V] in fp32."""
        return self.finish_logits(self.decoding_output(final).to(self.device))

    def finish_logits(self, logits: Tensor) -> Tensor:
        """The output layer's result in fp32, with the scale or cap that some models apply after it."""
        logits = logits.float()
        settings = vars(self.config)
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
    def output_weights(self, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output layer's weight [n, H] and bias [n] for these tokens, or for all, on the target's first device."""
        identity = torch.eye(self.config.hidden_size, dtype=self.dtype, device=self.device)
        with torch.inference_mode():
            (bias,) = self.output(torch.zeros_like(identity[:1])).to(self.device)
        weight: Any = self.output.stored if isinstance(self.output, StoredLinear) else self.output.weight
        if type(weight) not in (nn.Parameter, Tensor) or weight.is_meta or len(weight) != len(bias):
            # A placeholder under offload, a shard under tensor parallelism: only a call gives the truth.
            weight = torch.cat([self.output(rows).to(self.device) - bias for rows in identity.split(512)]).T
        weight = weight.detach().to(self.device)
        if ids is not None:
            weight, bias = weight[ids], bias[ids]
        weight = weight.to(self.dtype)
        if isinstance(self.output, StoredLinear):
            self.output.release()
        return weight, bias.clone()

    def record(self) -> dict[str, Any]:
        """What a store or a head notes of the target that it was made with."""
        record = {"target": self.name, "identity": asdict(self.identity), "fingerprint": self.fingerprint}
        return record | {"quantize": self.settings.quantize} if self.settings.quantize else record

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
            "quantize": self.settings.quantize,
            "kernel": self.backend.describe_kernel(),
            "tuning": self.backend.describe(),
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
