"""Plug-ins: modules of the user's that register heads, losses or drafters. Only a module that is named is imported."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from eagle.errors import UserError


class Registry[T]:
    """The heads, losses or drafters that can be chosen by name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.entries: dict[str, T] = {}
        self._owners: dict[str, str] = {}

    def add(self, name: str, entry: T, defined_by: Any) -> None:
        """A module may register a name again, as a notebook's cell does when it is rerun. Another module may not."""
        module = getattr(defined_by, "__module__", "?")
        if self._owners.setdefault(name, module) != module:
            raise UserError(f"{module} registers the {self.kind} {name!r}, which {self._owners[name]} already has")
        self.entries[name] = entry

    def get(self, name: str, key: str) -> T:
        """`key` is the setting that gave the name, for the message."""
        if name not in self.entries:
            raise UserError(
                f"{key} names the {self.kind} {name!r}, which is not one of {', '.join(self.entries)}; "
                "if it comes from a plug-in, add plugins=[MODULE]"
            )
        return self.entries[name]


def import_plugins(names: Iterable[str]) -> None:
    """Import each module, from the installed packages or else from the working directory."""
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise UserError(f"plugins has {name!r}; give a module's name, as in plugins=[my_package.heads]")
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(f"the plug-in {name} cannot be imported: {error}") from error
