"""The conversations to evaluate on."""

from dataclasses import dataclass, replace
from pathlib import Path

from eagle.config import PromptsConfig
from eagle.data.conversations import Conversation, Rejects, read_conversations
from eagle.data.store import HELDOUT, is_store

BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # model-written, and used for nothing else


@dataclass
class Prompts:
    """Read whole before any model is, so that a bad file is refused at once."""

    settings: PromptsConfig
    conversations: list[Conversation]
    rejects: Rejects

    @classmethod
    def read(cls, settings: PromptsConfig) -> "Prompts":
        rejects, path = Rejects(), Path(settings.path or BUILT_IN)
        path = path / f"{HELDOUT}.jsonl" if is_store(path) else path
        conversations = list(read_conversations(replace(settings, path=str(path)), rejects))
        if not conversations:
            reason = ": " + ": ".join(rejects.rows[0]) if rejects.rows else ""
            raise ValueError(f"prompts.path={settings.path} has no usable prompt{reason}")
        return cls(settings, conversations, rejects)
