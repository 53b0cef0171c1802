"""The methods by name, and making a head of one."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from eagle.config import HeadConfig, TrainConfig
from eagle.errors import UserError
from eagle.methods.architecture import Architecture
from eagle.methods.head import Head, SampleBatch
from eagle.methods.layout import Layout
from eagle.plugins import Registry
from eagle.target import Target


class Method(NamedTuple):
    head_type: type[Head]
    layout: Layout


METHODS: Registry[Method] = Registry("head")


def register_head[HeadType: type[Head]](kind: str, layout: Layout | None = None) -> Callable[[HeadType], HeadType]:
    """A class decorator, after which `head.kind=KIND` makes that head, and its checkpoints load."""

    def register(head_type: HeadType) -> HeadType:
        METHODS.add(kind, Method(head_type, layout or Layout()), defined_by=head_type)
        return head_type

    return register


def method_of(kind: str) -> Method:
    return METHODS.get(kind, "head.kind")


def derive_architecture(settings: HeadConfig, target: PreTrainedConfig) -> Architecture:
    """The architecture that these settings give on this target. Settings that the method does not read are refused."""
    head_type = method_of(settings.kind).head_type
    for field in fields(settings):
        value = getattr(settings, field.name)
        is_read = field.name in ("kind", "options", *head_type.settings)
        if not is_read and value and value != field.default:
            raise UserError(f"head.{field.name}={value} must be left out for head={settings.kind}")
    for name, value in settings.options.items():
        _check_option(name, value, head_type.options, settings.kind)
    with_defaults = replace(settings, options=head_type.options | settings.options)
    return head_type.architecture(with_defaults, target.get_text_config())


def build_head(arch: Architecture) -> Head:
    """The module alone, with random weights and no target."""
    return method_of(arch.kind).head_type(arch)


def new_head(
    arch: Architecture,
    target: Target,
    token_counts: Tensor | None = None,
    train: TrainConfig | None = None,
    sample: SampleBatch | None = None,
) -> Head:
    """An fp32 head that is ready to train. The last three arguments are those of `Head.initialise`."""
    head = build_head(arch).to(target.device)
    head.attach(target)
    counts = torch.zeros(arch.vocab_size) if token_counts is None else token_counts
    with torch.no_grad():
        head.initialise(target, counts, train or TrainConfig(), sample)
    return head


def describe_head(head: Head) -> dict[str, Any]:
    """For reports. An embedding is only looked up, so it is not among the parameters."""
    parameters = sum(weight.numel() for name, weight in head.named_parameters() if "embed_tokens" not in name)
    return {"kind": head.arch.kind, "hidden_size": head.arch.hidden_size, "parameters": parameters}


def _check_option(name: str, value: Any, defaults: dict[str, Any], kind: str) -> None:
    if name not in defaults:
        raise UserError(f"head={kind} has no head.options.{name}; its options are {', '.join(defaults) or 'none'}")
    default = defaults[name]
    allowed = (int, float) if type(default) is float else (type(default),)
    if default is not None and type(value) not in allowed:
        raise UserError(f"head.options.{name}={value!r} must be of the type {type(default).__name__}")
