"""The commands: each is a dataclass of its settings with a `run`. Imports wait inside `run`, to keep --help quick."""

from eagle.commands.base import Command
from eagle.commands.data import CaptureCommand, PreviewCommand
from eagle.commands.evaluation import CostsCommand, EvalCommand
from eagle.commands.serving import ChatCommand, ServeCommand
from eagle.commands.studies import DemoCommand, ReportCommand, SweepCommand
from eagle.commands.training import ExportCommand, TrainCommand

COMMANDS: dict[str, type[Command]] = {
    "demo": DemoCommand,
    "train": TrainCommand,
    "eval": EvalCommand,
    "chat": ChatCommand,
    "serve": ServeCommand,
    "sweep": SweepCommand,
    "report": ReportCommand,
    "costs": CostsCommand,
    "capture": CaptureCommand,
    "preview": PreviewCommand,
    "export": ExportCommand,
}

__all__ = ["COMMANDS", "Command"]
