"""Decides which column holds what. Where two readings are plausible, it refuses."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NoReturn

from eagle.errors import UserError
from eagle.target.messages import ROLES, is_empty, normal_key

# A row's cells by the normal form of their column's name. An empty cell is None.
Cells = dict[str, Any]

# Our name for a column, then the names that it goes by.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue"),
    "turns": ("turns",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "input"),
    "input": ("input", "context"),
    "answer": ("answer", "output", "response", "completion", "solution", "assistant"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
    "tools": ("tools",),
    "category": ("category",),
    # These three are for files with one message a row.
    "role": ("role", "from", "speaker", "sender"),
    "content": ("content", "value", "text", "message"),
    "conversation_id": ("conversation_id", "conv_id", "chat_id", "dialogue_id", "dialog_id", "session_id", "thread_id"),
}
MAIN = ("messages", "turns", "prompt", "text")  # a row's conversation comes from just one of these
MESSAGE_FIELDS = ("tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking")
MESSAGE_NAMES = ("message", "msg", "text", "content", "body", "comment", "utterance", "request")
METADATA = re.compile(r"(.*_)?(id|uuid|index|date|time|timestamp|at|source|model|lang|language|category|tools)")


class Ambiguous(UserError):
    """The file has more than one plausible reading, so it is refused as a whole."""


@dataclass
class Layout:
    """How rows are read."""

    columns: dict[str, str]  # our name -> the file's
    ignored: list[str] = field(default_factory=list)
    problem: str | None = None  # why such rows cannot be read at all

    @cached_property
    def description(self) -> str:
        read = ", ".join(f"{theirs!r} as {ours}" for ours, theirs in self.columns.items())
        if not self.ignored:
            return read
        return f"{read}; ignoring {', '.join(map(repr, self.ignored))}"


def known_names(named: Mapping[str, str]) -> set[str]:
    """Every column name that has a meaning, with those in the user's `columns`."""
    return {*chain(*COLUMNS.values()), *map(normal_key, named.values())}


def is_nan(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return isinstance(value, float) and math.isnan(value)


def cells_of(row: dict[str, Any]) -> Cells:
    instances = row.get("instances")
    if isinstance(instances, list) and instances and isinstance(instances[0], dict):
        # Self-Instruct keeps input and output one level down.
        row = instances[0] | row
        del row["instances"]
        if len(instances) > 1:
            row["instances[1:]"] = instances[1:]  # so that they are reported as ignored

    cells: Cells = {}
    for name, value in row.items():
        key = normal_key(name)
        if is_empty(value) or is_nan(value):
            cells.setdefault(key, None)
        elif cells.get(key) not in (None, value) and key in known_names({}):
            raise UserError(f"it has two columns named {key!r}")
        else:
            cells[key] = value
    return cells


class Layouts:
    """The layouts of one file, settled from a sample of its rows.

    Most files have one, but JSON lines from several data sets can be joined. A row that only lacks some columns of
    another is read like that one, since JSON often leaves an empty cell out.
    """

    def __init__(self, sample: Sequence[Cells], named: Mapping[str, str], section: str) -> None:
        self._named = named
        self._section = section
        self._known = frozenset(known_names(named))

        groups: dict[frozenset[str], list[Cells]] = {}
        for cells in sorted(sample, key=lambda cells: len(self._known_in(cells)), reverse=True):
            names = self._known_in(cells)
            widest = next((other for other in groups if names and names <= other), names)
            groups.setdefault(widest, []).append(cells)
        self._layouts = {names: choose_layout(rows, named, section) for names, rows in groups.items()}

    def of(self, cells: Cells) -> Layout:
        names = self._known_in(cells)
        if names not in self._layouts:
            wider = next((layout for other, layout in self._layouts.items() if names and names <= other), None)
            self._layouts[names] = wider or choose_layout([cells], self._named, self._section)
        return self._layouts[names]

    def _known_in(self, cells: Cells) -> frozenset[str]:
        return self._known.intersection(cells)


def choose_layout(rows: Sequence[Cells], named: Mapping[str, str], section: str) -> Layout:
    """The one reading of `rows`, given the columns that the user has `named`. Raises Ambiguous if there are two."""
    return _Chooser(rows, named, section).layout()


class _Chooser:
    """Gives out the columns one by one. Each serves once."""

    def __init__(self, rows: Sequence[Cells], named: Mapping[str, str], section: str) -> None:
        self.rows = rows
        self.key = f"{section}.columns"
        self.names = list(dict.fromkeys(chain.from_iterable(rows)))
        self.named = named
        self.chosen = {ours: normal_key(theirs) for ours, theirs in named.items()}

    def layout(self) -> Layout:
        present = ", ".join(self.names)
        for theirs in self.named.values():
            if normal_key(theirs) not in self.names:
                return Layout({}, problem=f"it has no column {theirs!r}, only {present}")

        if self._has_a_message_a_row():
            self._take_message_columns()
        else:
            if not self.chosen.keys() & MAIN:
                self._take_main_column()
            if not self.chosen.keys() & MAIN:
                problem = f"its prompt is empty, or in a column ({present}) that {self.key}.prompt=NAME must name"
                return Layout({}, problem=problem)
            if "prompt" in self.chosen:
                self._take("input")
                self._take_answer()
        for ours in ("system", "tools", "category"):
            self._take(ours)

        columns = {ours: self.chosen[ours] for ours in (*COLUMNS, *MESSAGE_FIELDS) if ours in self.chosen}
        return Layout(columns, ignored=self._free(self.names))

    def _take_main_column(self) -> None:
        # Whatever stands beside whole conversations is taken from them, as UltraChat's `prompt` is.
        if self._filled(COLUMNS["messages"]):
            self._take("messages")
            return

        prompts = self._prompt_candidates()
        turns = self._filled(COLUMNS["turns"])
        texts = [name for name in self._filled(COLUMNS["text"]) if not self._repeats(name, prompts)]
        readings = [("turns", name) for name in turns] + [("prompt", name) for name in prompts]
        if prompts == ["user"]:
            readings += [("prompt", name) for name in self._rivals_of_user()]
        elif prompts and texts:
            self._refuse([("prompt", prompts[0]), ("prompt", texts[0]), ("input", texts[0]), ("answer", texts[0])])
        else:
            readings += [("text", name) for name in texts]
        if texts and len(readings) == 1 and self._filled(COLUMNS["answer"]):
            readings.append(("prompt", texts[0]))  # plain text has no answer

        if len(readings) > 1:
            self._refuse(readings)
        self.chosen.update(readings)

    def _prompt_candidates(self) -> list[str]:
        names = self._filled(COLUMNS["prompt"])
        certain = [name for name in names if name not in ("user", "input")]
        if not certain:
            return names
        # Beside one of these, `input` is Alpaca's, and `user` is who asked unless it pairs with `assistant`.
        if "user" in names and "assistant" in self.names:
            return [*certain, "user"]
        return certain

    def _rivals_of_user(self) -> list[str]:
        """The columns that could hold the prompt if `user` were only the name of who asked."""
        rivals = [name for name in self._filled(MESSAGE_NAMES) if not self._is_formatted_pair(name)]
        if rivals or "assistant" in self.names:
            return rivals
        unknown = [name for name in self._free(self.names) if name not in known_names({})]
        return [name for name in unknown if self._has_words(name) and not METADATA.fullmatch(name)]

    def _is_formatted_pair(self, name: str) -> bool:
        return self._repeats(name, ["user"]) and self._repeats(name, self._filled(COLUMNS["answer"]))

    def _take_answer(self) -> None:
        # In MATH and its like, `answer` is only the final result of the worked `solution`.
        if "answer" not in self.chosen and self._filled(COLUMNS["answer"]) == ["answer", "solution"]:
            self.chosen["answer"] = "solution"
        self._take("answer")

    def _has_a_message_a_row(self) -> bool:
        if self.chosen.keys() & {"role", "content", "conversation_id"}:
            return True
        speakers = self._filled(COLUMNS["role"])
        if not speakers or self.chosen.keys() & {"messages", "turns", "answer"}:
            return False
        lists = [name for name in self._filled(COLUMNS["messages"] + COLUMNS["turns"]) if self._has_lists(name)]
        if lists or self._filled(COLUMNS["answer"]):
            return False
        if any(self._has_other_roles(name) for name in speakers):
            return True
        has_prompt = self.chosen.keys() & MAIN or self._filled(COLUMNS["prompt"])
        return not has_prompt and bool(self._filled(COLUMNS["content"]))

    def _take_message_columns(self) -> None:
        # Naming the column of the text must not turn an assistant's message into a prompt.
        for ours in ("prompt", "text"):
            if ours in self.chosen:
                self.chosen.setdefault("content", self.chosen.pop(ours))
        for ours in ("role", "content"):
            self._take(ours)
            if ours not in self.chosen:
                self._refuse_because(f"it has one message a row, but no {ours}; name it with {self.key}.{ours}=NAME")
        self._take("conversation_id")
        self.chosen.update((name, name) for name in self._free(MESSAGE_FIELDS))

        role = self.chosen["role"]
        only_prompts = all(normal_key(value) in ROLES["user"] for value in self._values(role))
        if "conversation_id" in self.chosen or only_prompts:
            return
        way_out = f"name the column that does with {self.key}.conversation_id=NAME, or write a list of messages a row"
        if not self._has_other_roles(role):
            way_out += f", or read each row as a prompt with {self.key}.prompt={self.chosen['content']}"
        self._refuse_because(f"it has one message a row, and nothing tells one conversation from the next; {way_out}")

    def _take(self, ours: str) -> None:
        """Give `ours` the one column that goes by a name of its."""
        if ours in self.chosen:
            return
        filled = self._filled(COLUMNS[ours])
        if len(filled) > 1:
            self._refuse([(ours, name) for name in filled])
        # A column that is empty in the sample may be filled further down.
        if candidates := filled or self._free(COLUMNS[ours]):
            self.chosen[ours] = candidates[0]

    def _free(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self.names and name not in self.chosen.values()]

    def _filled(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that are free, and not empty throughout."""
        return [name for name in self._free(names) if self._values(name)]

    def _values(self, name: str) -> list[Any]:
        return [cells[name] for cells in self.rows if cells.get(name) is not None]

    def _has_words(self, name: str) -> bool:
        return any(isinstance(value, str) and any(map(str.isalpha, value)) for value in self._values(name))

    def _has_lists(self, name: str) -> bool:
        return any(isinstance(value, list) or str(value).lstrip().startswith("[") for value in self._values(name))

    def _has_other_roles(self, name: str) -> bool:
        """Whether the column names a chat role other than the user's."""
        others = {alias for role, aliases in ROLES.items() if role != "user" for alias in aliases}
        return any(normal_key(value) in others for value in self._values(name))

    def _repeats(self, name: str, others: Sequence[str]) -> bool:
        """Whether a column mostly contains one of `others`, as the formatted `text` of Alpaca does."""
        for other in others:
            both = [cells for cells in self.rows if cells.get(name) is not None and cells.get(other) is not None]
            repeated = sum(str(cells[other]).strip() in str(cells[name]) for cells in both)
            if repeated > len(both) / 2:
                return True
        return False

    def _refuse(self, readings: Sequence[tuple[str, str]]) -> NoReturn:
        either = ", or ".join(f"{theirs!r} could be the {ours}" for ours, theirs in readings)
        settings = " or ".join(f"{self.key}.{ours}={theirs}" for ours, theirs in readings)
        self._refuse_because(f"{either}; choose with {settings}")

    def _refuse_because(self, reason: str) -> NoReturn:
        raise Ambiguous(f"has the columns {', '.join(self.names)}: {reason}")
