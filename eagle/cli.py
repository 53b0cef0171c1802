"""The `drafthead` command. Hydra turns its arguments into a `Command` dataclass, which is then run."""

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

# These errors are shown as one line. Any other is a fault in the code, and keeps its traceback.
MISTAKES = (UserError, OSError, HydraException, OmegaConfBaseException)
# The values of these keys are quoted for Hydra.
PATHS = ("out", "checkpoint", "metrics", "runs", "data.path", "prompts.path", "target.name", "target.offload_folder")
SPLITS = ("data.split", "prompts.split")  # such as train[:10%]
# The values of these keys are free text, which Hydra never sees.
TEXTS = {"chat": ("prompt", "system"), "serve": ("api_key", "host", "model_name")}
# These keys take entries of any name.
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
    """Run the command that `argv` names. By default those are the process's own arguments."""
    name, *arguments = argv or sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        lines = [f"  {key:8} {command.__doc__}" for key, command in COMMANDS.items()]
        print(USAGE.format(commands="\n".join(lines)))
        return
    if name not in COMMANDS:
        sys.exit(f"error: unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    arguments, texts = _take_texts(name, arguments)
    is_sweep = name == "sweep" or "-m" in arguments or "--multirun" in arguments
    sys.argv[1:] = [_for_hydra(argument, is_sweep) for argument in arguments]
    full_error = os.environ.get("HYDRA_FULL_ERROR", "0")
    mistakes = () if full_error == "1" else MISTAKES
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing its own report

    def job(config: DictConfig) -> None:
        with _reported(name, _ending_the_command(mistakes)):
            run(config, texts)

    try:
        with _reported(name, mistakes):
            hydra_main = hydra.main("pkg://eagle.configs", name, version_base="1.3")(job)
            hydra_main()
    finally:
        os.environ["HYDRA_FULL_ERROR"] = full_error


def _ending_the_command(mistakes: tuple[type[Exception], ...]) -> tuple[type[Exception], ...]:
    """Return those of `mistakes` that end the whole command when the current job raises them.

    In a sweep, Hydra goes on to the other points and names the one that failed. A refusal ends the sweep at once,
    unless the point runs in a launcher's process, which can only report back.
    """
    hydra_config = HydraConfig.get()
    if hydra_config.mode != RunMode.MULTIRUN:
        return mistakes
    if mistakes and hydra_config.runtime.choices["hydra/launcher"] == "basic":
        return (Refusal,)
    return ()


@contextmanager
def _reported(command: str, mistakes: tuple[type[Exception], ...]) -> Iterator[None]:
    """Exit with one line, and no traceback, on Ctrl-C or on one of `mistakes`."""
    try:
        yield
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        sys.exit(130)
    except mistakes as error:
        sys.exit(f"error: {_one_line(error, command)}")


def _take_texts(command: str, arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Split the arguments into those for Hydra, and free text by key. For chat, bare words are the prompt.

    Hydra would parse free text, and expand any ${...} in it.
    """
    for_hydra: list[str] = []
    texts: dict[str, str] = {}
    words: list[str] = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_override_or_flag = re.match(r"[+~]*[\w./@]+=|--?[a-z-]+(=|$)", argument)
        is_value_of_flag = for_hydra and _takes_a_value(for_hydra[-1])
        if equals and key in TEXTS.get(command, ()):
            texts[key] = value
        elif command == "chat" and not is_override_or_flag and not is_value_of_flag:
            words.append(argument)
        else:
            for_hydra.append(argument)
    if words:
        texts["prompt"] = " ".join([*words, texts.get("prompt", "")]).strip()
    return for_hydra, texts


def _takes_a_value(argument: str) -> bool:
    """Return whether this is one of Hydra's own flags whose value is the next argument."""
    return re.fullmatch(r"--(cfg|package|config-\w+)|-(c|p|cp|cn|cd)", argument) is not None


def _for_hydra(argument: str, is_sweep: bool) -> str:
    """Quote a path or a split, and put ++ before a key of a mapping, so that users need not know Hydra's grammar."""
    key, _, value = argument.partition("=")
    is_unset = value in ("", "null")
    is_quoted = value.startswith(("'", '"'))
    is_swept = is_sweep and "," in value
    if key in PATHS + SPLITS and not (is_unset or is_quoted or is_swept):
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    if key.startswith(MAPPINGS):
        return f"++{argument}"
    return argument


def run(config: DictConfig, texts: dict[str, str]) -> None:
    """Run one Hydra job: a whole command, or one point of a sweep. `texts` are the values that Hydra has not seen."""
    hydra_config = HydraConfig.get()
    # The config is merged into a fresh schema, since Hydra lets + add any key, even a misspelt one.
    schema = OmegaConf.structured(COMMANDS[str(hydra_config.job.config_name)])
    settings = OmegaConf.merge(schema, OmegaConf.to_container(config, resolve=True))
    command = cast(Command, OmegaConf.to_object(settings))
    for key in PATHS:
        _check_home(key, OmegaConf.select(settings, key))

    is_sweep = hydra_config.mode == RunMode.MULTIRUN
    out = Path(hydra_config.runtime.output_dir if is_sweep else command.out).expanduser()
    if command.writes:
        _check_writable(out)
    _log_to_stderr()
    import_plugins(command.plugins)
    command = replace(command, out=str(out), **texts)  # type: ignore[arg-type]
    command.run()


def _check_home(key: str, path: str | None) -> None:
    """Refuse a path such as ~data/x, which starts in the home folder of a user who does not exist."""
    try:
        Path(path or "").expanduser()
    except RuntimeError as error:
        raise UserError(f"{key}={path} starts in a home folder that does not exist; your own is ~/") from error


def _check_writable(out: Path) -> None:
    nearest_existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not (nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)):
        raise UserError(f"out={out} cannot be written: {nearest_existing} is not a writable folder")


def _log_to_stderr() -> None:
    """Print the library's log. Of several ranks, all but the first print only errors."""
    is_main_rank = os.environ.get("RANK", "0") == "0"
    log = logging.getLogger("eagle")
    log.setLevel(logging.INFO if is_main_rank else logging.ERROR)
    log.handlers = [_Handler()]
    log.propagate = False


class GuardMultirun(Callback):
    """A Hydra callback that refuses a sweep whose folder holds someone else's multirun.yaml.

    Hydra saves a sweep's config under that name before any command runs, over whatever is there.
    """

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        file = Path(config.hydra.sweep.dir) / "multirun.yaml"
        is_ours = file.is_file() and b"eagle.configs" in file.read_bytes()
        if file.exists() and not is_ours:
            sys.exit(f"error: {not_made_here(file)}")  # Hydra would turn an exception into a warning


class _Handler(logging.StreamHandler):
    """Writes to whatever stderr is now, which under a progress bar is the bar's console.

    A record that carries an exception is followed by its traceback.
    """

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno > logging.INFO else ""
        print(prefix + self.format(record), file=sys.stderr)


def _one_line(error: BaseException, command: str) -> str:
    """Return the error's message as one line. Hydra's messages for unknown keys and bad syntax are reworded."""
    text = str(error)
    cause = error.__cause__
    original = cause or error
    if isinstance(original, ConfigAttributeError | ConfigKeyError):
        key = text.split("'")[1] if text.startswith("Could not override") else str(original.full_key)
        known_keys = _keys(OmegaConf.structured(COMMANDS[command]))
        close = get_close_matches(key, known_keys, n=1)
        hint = f"did you mean {close[0]}?" if close else f"see drafthead {command} --help"
        return f"drafthead {command} has no key {key}; {hint}"
    if override := getattr(error, "override", None):
        return f"cannot parse {override}; write key=value, quoting unusual values twice, as in \"key='a (b)'\""
    if isinstance(error, HydraException) and isinstance(cause, OmegaConfBaseException):
        text += ": " + str(cause).partition("\n")[0]
    text, _, _ = text.partition("Config search path")
    return " ".join(text.split())


def _keys(config: DictConfig, prefix: str = "") -> list[str]:
    """Return the dotted name of every section and setting in `config`."""
    keys = [f"{prefix}{key!s}" for key in config]
    for key, value in config.items():
        if isinstance(value, DictConfig):
            keys += _keys(value, f"{key!s}.")
    return keys


if __name__ == "__main__":
    main()
