"""Every setting, with its default and its check. docs/config.md explains them."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from eagle.errors import UserError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NODES = 1024


class Section:
    """A group of settings whose errors name the key as the user types it."""

    section: ClassVar[str]

    def _check(self, key: str, holds: bool, must: str) -> None:
        """Unless `holds`, raise a UserError that says what the setting `must` be."""
        if not holds:
            raise UserError(f"{self.section}.{key}={getattr(self, key)} must be {must}")

    def _one_of(self, key: str, *choices: str) -> None:
        self._check(key, getattr(self, key) in choices, f"one of {', '.join(choices)}")

    def _at_least(self, low: float, *keys: str) -> None:
        for key in keys:
            value = getattr(self, key)
            self._check(key, value is None or low <= value < math.inf, f"at least {low}")

    def _at_most(self, high: float, *keys: str) -> None:
        for key in keys:
            value = getattr(self, key)
            self._check(key, value is None or value <= high, f"at most {high}")

    def _positive(self, *keys: str) -> None:
        for key in keys:
            value = getattr(self, key)
            self._check(key, value is None or 0 < value < math.inf, "above 0")


@dataclass
class TargetConfig(Section):
    """The model that the head drafts for, and how it is loaded and run."""

    section: ClassVar[str] = "target"

    name: str | None = None  # None: the checkpoint's or store's own, else DEFAULT_TARGET
    device: str = "auto"
    dtype: str = "auto"  # float32 on a CPU, the model's own on a GPU
    kernel: str = "auto"
    pack: bool = True  # fused linear layers, with pre-packed weights on a CPU
    compile: bool | None = None  # None: wherever the model and the machine allow
    graphs: bool | None = None  # each round as a CUDA graph; None: wherever the model allows
    device_map: Any = None  # as transformers takes it: "auto", or module names to devices
    max_memory: dict[Any, Any] = field(default_factory=dict)
    offload_folder: str | None = None
    tensor_parallel: int = 1  # ranks that share one copy of the target
    trust_remote_code: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)  # for the chat template
    quantize: str | None = None  # "int8": 8-bit weights on a CPU, which changes the output a little

    def __post_init__(self) -> None:
        self._one_of("dtype", "auto", "float32", "bfloat16", "float16")
        self._one_of("kernel", "auto", "native", "triton", "flash_attn", "torch_flash", "sdpa", "dense")
        self._check("quantize", self.quantize in (None, "int8"), "int8 or null")
        self._at_least(1, "tensor_parallel")
        self._check("device_map", self.tensor_parallel == 1 or not self.device_map, "unset with tensor_parallel")

    @classmethod
    def of(cls, target: "str | os.PathLike | TargetConfig | None") -> "TargetConfig":
        """Return the settings for a target that is given as a name, a path, settings or None."""
        if isinstance(target, TargetConfig):
            return target
        if target is None:
            return cls()
        return cls(name=str(target))

    def filled(self, name: str, template_args: dict[str, Any]) -> "TargetConfig":
        """Return a copy that takes what a head or a store remembers, wherever the user has set nothing."""
        return replace(self, name=self.name or name, template_args=template_args | self.template_args)


@dataclass
class HeadConfig(Section):
    """The drafting method and the size of a new head."""

    section: ClassVar[str] = "head"

    kind: str = "eagle3"
    hidden_size: int | None = None  # None: the target's
    intermediate_size: int | None = None  # None: the target's, scaled with the width
    kv_heads: int | None = None  # None: the target's, or the most below that which divide the heads
    layers: int = 1
    # These are EAGLE-3's. A method refuses the settings that it does not read.
    taps: list[int] | None = None  # None: the inputs of layers 2, L // 2 and L - 3
    draft_vocab_size: int | None = None  # None: a sixth of the target's, from 4,096 to 32,000
    fc_norm: bool | None = None  # None: true
    norm_output: bool | None = None  # None: true
    norm_before_fc: bool | None = None  # None: false
    norm_before_residual: bool | None = None  # None: false
    options: dict[str, Any] = field(default_factory=dict)  # a plug-in's own settings

    def __post_init__(self) -> None:
        self._at_least(1, "hidden_size", "intermediate_size", "kv_heads", "layers", "draft_vocab_size")


@dataclass
class SourceConfig(Section):
    """Where conversations come from."""

    path: str | None = None
    subset: str | None = None
    split: str | None = None
    streaming: bool = True  # false: download a hub data set into the cache first
    columns: dict[str, str] = field(default_factory=dict)  # our name -> the file's
    limit: int | None = None
    turns: int | None = None  # keep the first so many user turns of each conversation

    def __post_init__(self) -> None:
        self._at_least(1, "limit", "turns")


@dataclass
class PromptsConfig(SourceConfig):
    """The prompts that an evaluation decodes."""

    section: ClassVar[str] = "prompts"


@dataclass
class DataConfig(SourceConfig):
    """The training data: its sources, how the target answers them, and how the result is stored."""

    section: ClassVar[str] = "data"

    mix: list[dict[str, Any]] = field(default_factory=list)  # sources, each with a path and a weight
    answers: str = "rewrite"
    online: bool | None = None  # None: online for given conversations, stored for the target's own
    minutes: float | None = None  # stop writing data after this long
    max_length: int = 2048
    max_new_tokens: int = 256
    temperature: float = 0.0
    heldout: int = 32
    max_rejects: float = 0.2
    batch_size: int = 128
    shard_rows: int = 128
    dtype: str = "bfloat16"
    max_gib: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of("answers", "rewrite", "keep")
        self._one_of("dtype", "bfloat16", "float32")
        self._at_least(0, "temperature", "heldout")
        self._at_least(1, "max_new_tokens", "batch_size", "shard_rows")
        self._at_least(4, "max_length")
        self._positive("minutes", "max_gib")
        self._check("max_rejects", 0 <= self.max_rejects <= 1, "a share from 0 to 1")
        self._check("mix", not (self.mix and self.path), "empty when data.path is given")


@dataclass
class TrainConfig(Section):
    """A training run's limits, optimiser and losses."""

    section: ClassVar[str] = "train"

    # Whichever limit comes first ends the run. With none, it takes DEFAULT_EPOCHS.
    max_steps: int | None = None
    minutes: float | None = None
    epochs: float | None = None
    batch_tokens: int = 1024
    accumulation: int = 1
    optimiser: str = "adamw"
    learning_rate: float | None = None  # None: scaled inversely with the head's width
    warmup: float = 0.03  # share of the run
    weight_decay: float = 0.1
    clip: float = 1.0
    unroll: int | None = None  # None: the head kind's recipe, as for losses and noise
    unroll_start: int | None = None  # the unroll grows from this over the run; None: it stays
    step_weights: list[float] | None = None  # of each unroll step; None: 0.8 ** step
    losses: dict[str, float] = field(default_factory=dict)
    noise: float | None = None
    train_output: bool | None = None  # None: only a narrow head trains its output layer
    random_output: bool = False  # a new EAGLE-3 head's output layer starts from noise, not from the target's
    prime: bool = True  # a new EAGLE-3 head starts with attention that reads and copies tokens
    precision: str = "auto"
    gradient_checkpointing: bool = False
    eval_depth: int = 5
    evaluations: int = 10
    save_minutes: float = 5.0

    def __post_init__(self) -> None:
        self._at_least(1, "max_steps", "batch_tokens", "accumulation", "unroll", "eval_depth", "evaluations")
        self._at_least(1, "unroll_start")
        self._positive("minutes", "epochs", "learning_rate", "clip")
        self._at_least(0, "weight_decay", "noise", "save_minutes")
        self._check("warmup", 0 <= self.warmup < 1, "a share from 0 to 1")
        weights = self.step_weights
        if weights is not None:
            are_weights = all(0 <= weight < math.inf for weight in weights)
            self._check("step_weights", are_weights and any(weights), "weights, not all 0")
            self._check("step_weights", self.unroll in (None, len(weights)), "one weight for each step of train.unroll")
        self._one_of("optimiser", "adamw", "muon")
        self._one_of("precision", "auto", "float32", "bfloat16")


@dataclass
class TrackerConfig(Section):
    """Where metrics go besides the run's own log."""

    section: ClassVar[str] = "tracker"

    kind: str = "none"
    project: str = "drafthead"
    name: str | None = None

    def __post_init__(self) -> None:
        self._one_of("kind", "none", "wandb", "tensorboard")


@dataclass
class DecodeConfig(Section):
    """How text is generated: the draft's shape, batching and sampling."""

    section: ClassVar[str] = "decode"

    mode: str = "auto"
    depth: int | None = None  # draft levels; None: the mode's own
    nodes: int = 60  # dynamic_tree and auto: the most nodes to verify, root included
    branches: int | None = None  # dynamic_tree and auto: children per node and nodes expanded per level
    paths: list[Any] | None = None  # static_tree: each node as its child ranks; None: EAGLE-1's tree
    window: int | None = None  # the head attends to this many recent tokens
    lookup: bool | None = False  # None: wherever it cannot lose, which is under auto outside CUDA graphs
    lookup_tokens: int = 8
    drafters: list[str] = field(default_factory=list)  # from plug-ins; they add to the draft as lookup does
    batch_size: int = 1
    cache_gib: float | None = None  # the KV cache's budget on each device; None: half of the memory that is free
    prefill_chunk: int = 512
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: list[str] = field(default_factory=list)
    frequent_tokens: bool | None = None  # a head with the whole vocabulary drafts only these; None: under auto

    def __post_init__(self) -> None:
        self._one_of("mode", "auto", "chain", "static_tree", "dynamic_tree", "plain")
        self._at_least(0, "depth", "temperature", "top_k")
        self._at_least(1, "nodes", "branches", "window", "lookup_tokens")
        self._at_least(1, "batch_size", "prefill_chunk", "max_new_tokens")
        self._at_most(64, "depth", "branches", "lookup_tokens")
        self._at_most(MAX_NODES, "nodes")
        self._check("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        self._check("min_p", 0 <= self.min_p <= 1, "from 0 to 1")
        self._positive("repetition_penalty", "cache_gib")
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        self.stop = list(self.stop or ())
        self._check("stop", all(isinstance(text, str) and text for text in self.stop), "non-empty strings")
        if self.paths is not None:
            self._check("paths", self.mode == "static_tree", "left out unless decode=static_tree")
            _check_paths(self.paths)

    @property
    def drafts_frequent_tokens(self) -> bool:
        return self.mode == "auto" if self.frequent_tokens is None else self.frequent_tokens

    def plain(self) -> "DecodeConfig":
        """Return settings that generate the same text with no draft of any kind."""
        return replace(self, mode="plain", paths=None, lookup=False, drafters=[])


def _check_paths(paths: list[Any]) -> None:
    """Raise UserError unless `paths` is a tree: distinct lists of child ranks, each with its parent among them."""
    if not 0 < len(paths) < MAX_NODES:
        raise UserError(f"decode.paths must list from 1 to {MAX_NODES - 1} nodes, such as [[0],[1],[0,0]]")
    for path in paths:
        ranks = path if isinstance(path, list | tuple) else ()
        if not ranks or not all(type(rank) is int and 0 <= rank < 64 for rank in ranks):
            raise UserError(f"decode.paths: {path!r} is not a list of child ranks from 0 to 63, such as [0,1]")
    nodes = [tuple(path) for path in paths]
    for node in nodes:
        if nodes.count(node) > 1:
            raise UserError(f"decode.paths: {list(node)} is given twice")
        if len(node) > 1 and node[:-1] not in nodes:
            raise UserError(f"decode.paths: {list(node)} lacks its parent {list(node[:-1])}")
