"""The `drafthead` command: Hydra in, typed settings out, one call."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from eagle.commands import COMMANDS, Command
from eagle.errors import Refusal, UserError, not_made_here
from eagle.plugins import import_plugins

USAGE = """\
usage: drafthead COMMAND [key=value ...]

Distil EAGLE speculative-decoding heads and decode faster with them.

{commands}

`drafthead COMMAND --help` lists a command's keys. With -m, values separated by commas are swept.
"""

MISTAKES = (UserError, OSError, HydraException, OmegaConfBaseException)
PATHS = ("out", "checkpoint", "metrics", "runs", "data.path", "prompts.path", "target.name", "target.offload_folder")
SPLITS = ("data.split", "prompts.split")  # such as train[:10%]
TEXTS = {"chat": ("prompt", "system"), "serve": ("api_key", "host", "model_name")}
MAPPINGS = (
    "data.columns",
    "prompts.columns",
    "head.options",
    "train.losses",
    "target.template_args",
    "target.max_memory",
)

for _name, _command in COMMANDS.items():
    ConfigStore.instance().store(f"{_name}_schema", _command(out=f"runs/{_name}"))


def main(argv: list[str] | None = None) -> None:
    name, *arguments = argv or sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE.format(commands="\n".join(f"  {key:8} {command.__doc__}" for key, command in COMMANDS.items())))
        return
    if name not in COMMANDS:
        sys.exit(f"error: unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    arguments, texts = _take_texts(name, arguments)
    sweep = name == "sweep" or bool({"-m", "--multirun"} & {*arguments})
    sys.argv[1:] = [_as_meant(argument, sweep) for argument in arguments]
    before = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing its own report
    mistakes = () if before == "1" else MISTAKES

    def job(config: DictConfig) -> None:
        with _reported(name, _ending_the_command(mistakes)):
            run(config, texts)

    try:
        with _reported(name, mistakes):
            hydra.main("pkg://eagle.configs", name, version_base="1.3")(job)()
    finally:
        os.environ["HYDRA_FULL_ERROR"] = before


def _ending_the_command(mistakes: tuple[type[Exception], ...]) -> tuple[type[Exception], ...]:
    """In a sweep, Hydra goes on to the other points and names the one that failed.

    A refusal ends the sweep at once, unless the point runs in a launcher's process, which can only report back.
    """
    job = HydraConfig.get()
    if job.mode != RunMode.MULTIRUN:
        return mistakes
    return (Refusal,) if mistakes and job.runtime.choices["hydra/launcher"] == "basic" else ()


@contextmanager
def _reported(command: str, mistakes: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        sys.exit(130)
    except mistakes as error:
        sys.exit(f"error: {_one_line(error, command)}")


def _take_texts(command: str, arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Free text never meets Hydra, which would parse it and expand any ${...}. For chat, bare words are the prompt."""
    rest, texts, words = list[str](), dict[str, str](), list[str]()
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if equals and key in TEXTS.get(command, ()):
            texts[key] = value
        elif command == "chat" and not re.match(r"[+~]*[\w./@]+=|--?[a-z-]+(=|$)", argument) and not _is_flag(rest):
            words.append(argument)
        else:
            rest.append(argument)
    return rest, texts | ({"prompt": " ".join([*words, texts.get("prompt", "")]).strip()} if words else {})


def _is_flag(arguments: list[str]) -> bool:
    """Whether the last is one of Hydra's own that take a value."""
    return bool(arguments) and re.fullmatch(r"--(cfg|package|config-\w+)|-(c|p|cp|cn|cd)", arguments[-1]) is not None


def _as_meant(argument: str, sweep: bool) -> str:
    """Spares users two rules of Hydra's grammar: quoting a path or a split, and + before a new key of a mapping."""
    key, _, value = argument.partition("=")
    if key in PATHS + SPLITS and value not in ("", "null") and value[0] not in "'\"" and not (sweep and "," in value):
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return f"++{argument}" if key.startswith(MAPPINGS) else argument


def run(config: DictConfig, texts: dict[str, str]) -> None:
    job = HydraConfig.get()
    # Merged into a fresh schema, since Hydra lets + add any key, even a misspelt one.
    schema = OmegaConf.structured(COMMANDS[str(job.job.config_name)])
    command = cast(Command, OmegaConf.to_object(OmegaConf.merge(schema, OmegaConf.to_container(config, resolve=True))))
    out = Path(job.runtime.output_dir if job.mode == RunMode.MULTIRUN else command.out).expanduser()
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if command.writes and not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"out={out} cannot be written: {existing} is not a writable folder")
    log = logging.getLogger("eagle")
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    log.handlers, log.propagate = [_Handler()], False
    import_plugins(command.plugins)
    replace(command, **{"out": str(out), **texts}).run()  # type: ignore[arg-type]


class GuardMultirun(Callback):
    """Hydra saves a sweep's config as multirun.yaml before any command runs, over whatever has that name."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        file = Path(config.hydra.sweep.dir) / "multirun.yaml"
        if file.exists() and not (file.is_file() and b"eagle.configs" in file.read_bytes()):
            sys.exit(f"error: {not_made_here(file)}")  # Hydra would turn an exception into a warning


class _Handler(logging.StreamHandler):
    """Writes to whatever stderr is now, which under a progress bar is the bar's console.

    A record that carries an exception is followed by its traceback.
    """

    def emit(self, record: logging.LogRecord) -> None:
        print(("warning: " if record.levelno > logging.INFO else "") + self.format(record), file=sys.stderr)


def _one_line(error: BaseException, command: str) -> str:
    text, cause = str(error), error.__cause__
    if isinstance(unknown := cause or error, ConfigAttributeError | ConfigKeyError):
        key = text.split("'")[1] if text.startswith("Could not override") else str(unknown.full_key)
        close = get_close_matches(key, _keys(OmegaConf.structured(COMMANDS[command])), 1)
        hint = f"did you mean {close[0]}?" if close else f"see drafthead {command} --help"
        return f"drafthead {command} has no key {key}; {hint}"
    if override := getattr(error, "override", None):
        return f"cannot parse {override}; write key=value, quoting unusual values twice, as in \"key='a (b)'\""
    if isinstance(error, HydraException) and isinstance(cause, OmegaConfBaseException):
        text += ": " + str(cause).partition("\n")[0]
    return " ".join(text.partition("Config search path")[0].split())


def _keys(config: DictConfig, prefix: str = "") -> list[str]:
    nested = [_keys(value, f"{key!s}.") for key, value in config.items() if isinstance(value, DictConfig)]
    return [f"{prefix}{key!s}" for key in config] + [key for keys in nested for key in keys]


if __name__ == "__main__":
    main()
