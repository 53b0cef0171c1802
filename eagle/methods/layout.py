"""How a method's heads are named on disk."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from eagle.errors import UserError
from eagle.methods.architecture import Architecture
from eagle.methods.head import Head
from eagle.methods.tensors import Tensors
from eagle.target import LazyTarget

Config = dict[str, Any]


class Layout:
    """The default: tensors have their names in the module, and the config holds the architecture as it is.

    A method that other tools also read or write subclasses this.
    """

    title: ClassVar[str] = "Draft"  # on a model card
    formats: ClassVar[tuple[str, ...]] = ()  # that `export` can write

    def recognises(self, config: Config, names: Collection[str]) -> bool:
        """Whether another tool's checkpoint, with these tensor names on disk, holds a head of this method."""
        return False

    def module_name(self, disk_name: str) -> str | None:
        """A tensor's name in the module, or None for a tensor that holds nothing of the head's."""
        return disk_name

    def disk_name(self, name: str, arch: Architecture) -> str:
        return name

    def on_disk(self, tensors: Tensors, arch: Architecture) -> Tensors:
        return {self.disk_name(name, arch): tensor for name, tensor in tensors.items()}

    def read_config(
        self, head_type: type[Head], config: Config, tensors: Tensors, target: PreTrainedConfig
    ) -> Architecture:
        """The architecture of a checkpoint. `tensors` has the module's names."""
        try:
            fields = config["architecture"]
            return head_type.architecture_type(**fields | {"taps": tuple(fields["taps"])})
        except (KeyError, TypeError) as error:
            raise UserError(f"its config does not describe a {head_type.__name__} ({error})") from error

    def write_config(self, arch: Architecture, target_dtype: object) -> Config:
        return {"architecture": asdict(arch)}

    def drop_unused(self, tensors: Tensors) -> Tensors:
        """The tensors without those that were written only to suit another engine."""
        return tensors

    def export(
        self, format: str, arch: Architecture, tensors: Tensors, target: LazyTarget
    ) -> tuple[Architecture, Config, Tensors]:
        """The head as one of `formats` holds it. Raises UserError if that format cannot express it."""
        raise NotImplementedError

    def serving_command(self, format: str, target: str, folder: str) -> str:
        """A shell command that serves the export in `folder`."""
        raise NotImplementedError
