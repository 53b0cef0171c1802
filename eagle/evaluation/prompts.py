"""The conversations to evaluate on."""

from dataclasses import dataclass, replace
from pathlib import Path

from eagle.config import PromptsConfig
from eagle.data.conversations import Conversation, Rejects, describe_columns, read_conversations
from eagle.data.store import HELDOUT, is_store
from eagle.errors import UserError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # model-written, and used for nothing else


@dataclass
class Prompts:
    """Read whole before any model is, so that a bad file is refused at once."""

    settings: PromptsConfig
    conversations: list[Conversation]
    rejects: Rejects
    reading: str  # a line for the log, which says what the columns were read as

    @classmethod
    def read(cls, settings: PromptsConfig) -> "Prompts":
        path = Path(settings.path or BUILT_IN)
        if is_store(path):
            path = path / f"{HELDOUT}.jsonl"
        source = replace(settings, path=str(path))

        # Quiet until the whole file has passed, so that a refusal is the only line.
        rejects = Rejects(quiet=True)
        conversations = list(read_conversations(source, rejects))
        if not conversations:
            reason = ": " + ": ".join(rejects.rows[0]) if rejects.rows else ""
            raise UserError(f"prompts.path={settings.path} has no usable prompt{reason}")

        reading = f"Reading {settings.path or 'the built-in prompts'}: {describe_columns(source)}"
        if rejects.rows:
            origin, reason = rejects.rows[0]
            reading += f". Rejected {len(rejects.rows)} of {rejects.seen} rows, the first at {origin}: {reason}"
        return cls(settings, conversations, rejects, reading)
