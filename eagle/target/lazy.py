"""A target that can be compared with what a file records, before its weights are loaded."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from eagle.config import TargetConfig
from eagle.errors import Refusal
from eagle.target.identity import Identity
from eagle.target.loading import canonical_name, load_target, read_config, read_identity
from eagle.target.model import Target


class LazyTarget:
    """Made from settings, it loads the target on the first `load`. It can also wrap one that is loaded."""

    def __init__(self, source: TargetConfig | Target, before_loading: Callable[[], object] = lambda: None) -> None:
        self._before_loading = before_loading
        self.loaded = source if isinstance(source, Target) else None
        self.settings = replace(source.settings, name=source.name) if isinstance(source, Target) else source
        self.name = canonical_name(self.settings)

    @cached_property
    def config(self) -> PreTrainedConfig:
        return self.loaded.config if self.loaded else read_config(self.settings)

    @property
    def final_tap(self) -> int:
        """The tap of its final state, which is also its number of layers."""
        return self.config.get_text_config().num_hidden_layers

    @cached_property
    def identity(self) -> Identity:
        return self.loaded.identity if self.loaded else read_identity(self.settings, self.config)

    def load(self) -> Target:
        if self.loaded is None:
            self._before_loading()
            self.loaded = load_target(self.settings)
        return self.loaded

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        """As `Target.differences`. Only a record with nothing but a fingerprint needs the weights loaded."""
        if "identity" in record:
            return self.identity.differences(Identity(**record["identity"]))
        return self.load().differences(record) if "fingerprint" in record else []

    def check(self, record: Mapping[str, Any], folder: Path, way_out: str = "use another out") -> None:
        """Refuse to reuse what `folder` holds, unless `record` says that it was made with this target."""
        if differences := self.differences(record):
            raise Refusal(
                f"{folder} was made with another target: {self.name} has {' and '.join(differences)}; {way_out}"
            )
