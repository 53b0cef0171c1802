"""One turn of a conversation as text: its prompt, and what the target would write to give a certain answer."""

import re
from collections.abc import Sequence

from eagle.errors import UserError
from eagle.target.markers import placeholder
from eagle.target.messages import Message, Tools
from eagle.target.template import THINK_CLOSE, THINK_OPEN, Template

# What a template can leave out or change, each worded to follow "rows".
TOOLS_LEFT_OUT = "have tools, which the chat template leaves out"
ROLE_LEFT_OUT = "have a {role} message that the chat template leaves out of a prompt"
REASONING_LEFT_OUT = "have reasoning that the chat template leaves out of the answer"
CONTENT_LEFT_OUT = "have text beside a tool call, which the chat template leaves out of the answer"
CALLS_AS_TEXT = "have tool calls, which the chat template has no form for, so they are written as <tool_call> text"

_MARK = placeholder()  # put into a message to find where, and whether, the template shows it
_INLINE_REASONING = re.compile(rf".*?{THINK_CLOSE}\s*|\s*{THINK_OPEN}.*", re.DOTALL)


class Turn:
    """The turn that follows `history`. `left_out` collects what `check_prompt` and `written` find missing."""

    def __init__(self, template: Template, history: Sequence[Message], tools: Tools) -> None:
        self.template = template
        self.history = history
        self.tools = tools
        self.prompt = template.render(history, tools, prompt=True)
        self.left_out: set[str] = set()

    def check_prompt(self) -> None:
        """Note the tools, system text and tool results that the prompt does not show."""
        if self.tools and self._prompt_without_tools() == self.prompt:
            self.left_out.add(TOOLS_LEFT_OUT)
        marked = list(self.history)
        roles = {}
        for index, message in enumerate(self.history):
            if message["role"] in ("system", "tool") and message["content"]:
                mark = f"{_MARK}{index}_"
                marked[index] = message | {"content": message["content"] + mark}
                roles[mark] = message["role"]
        if roles:
            text = self.template.render(marked, self.tools, prompt=True)
            self.left_out |= {ROLE_LEFT_OUT.format(role=role) for mark, role in roles.items() if mark not in text}

    def written(self, answer: Message) -> str:
        """The text that the target would write after the prompt to give this answer, to the end of its turn."""
        answer = answer | {"content": answer["content"] or ""}
        form = self.template.reasoning_form
        if answer.get("tool_calls"):
            self._check_calls(answer)
        elif form and form.opens(answer["content"]) and not answer.get("reasoning_content"):
            return answer["content"] + form.ending  # it is already in the target's own words
        text = self._continuation(answer)
        if text is not None and self._has_its_reasoning(text, answer):
            return text

        # The template drops or doubles the reasoning, so it renders only the rest of the answer.
        block, bare = self._take_reasoning(answer)
        if self._opens_reasoning:
            return self._finish_open_block(block) + self._from_content(bare)
        if block and self._has_room_for_reasoning(answer):
            text = self._continuation(bare | {"content": _MARK + bare["content"]})
            if text is not None and _MARK in text:
                return text.replace(_MARK, block)
        if block:
            self.left_out.add(REASONING_LEFT_OUT)
        text = self._continuation(bare)
        return self._from_content(bare) if text is None else text

    @property
    def _opens_reasoning(self) -> bool:
        """Whether the generation prompt opens a reasoning block, as DeepSeek-R1's does."""
        return self.prompt.rstrip().endswith(THINK_OPEN) and THINK_OPEN in self._after_history(None)

    def _has_room_for_reasoning(self, answer: Message) -> bool:
        """Not if the prompt has closed the block, or the template has a place for reasoning and left it empty."""
        if THINK_CLOSE in self._after_history(None):
            return False
        return self.template.reasoning_field is None or not answer.get("reasoning_content")

    def _has_its_reasoning(self, text: str, answer: Message) -> bool:
        """Whether `text` shows the answer's reasoning, and opens and closes its block once."""
        if self._opens_reasoning and (THINK_CLOSE not in text or text.lstrip().startswith(THINK_OPEN)):
            return False
        if answer.get("reasoning_content"):
            return text != self._continuation(_without_reasoning(answer))
        closings = answer["content"].count(THINK_CLOSE)
        return closings == 0 or text.count(THINK_CLOSE) == closings

    def _take_reasoning(self, answer: Message) -> tuple[str, Message]:
        """The answer's reasoning as a <think> block, which is empty if it has none, and the answer without it."""
        bare = _without_reasoning(answer)
        if answer.get("reasoning_content"):
            return self._block(answer["reasoning_content"]), bare
        inline = _INLINE_REASONING.match(answer["content"])
        if inline is None:
            return "", bare
        return inline.group(), bare | {"content": answer["content"][inline.end() :]}

    def _block(self, reasoning: str) -> str:
        """A model whose opening tag has a line to itself gives the closing tag one too, and then a blank line."""
        if self.prompt.endswith(THINK_OPEN + "\n"):
            return f"{THINK_OPEN}\n{reasoning.strip()}\n{THINK_CLOSE}\n\n"
        return f"{THINK_OPEN}{reasoning}{THINK_CLOSE}"

    def _finish_open_block(self, block: str) -> str:
        """The part of a reasoning block that the prompt has not supplied. With no reasoning, it only closes."""
        block = block or self._block("")
        if not block.lstrip().startswith(THINK_OPEN):
            return block
        supplied_whitespace = self.prompt.rpartition(THINK_OPEN)[2]
        return block.lstrip().removeprefix(THINK_OPEN).removeprefix(supplied_whitespace)

    def _continuation(self, answer: Message) -> str | None:
        """What the finished turn adds to the generation prompt, or None if it does not start with that."""
        text = self.template.render([*self.history, answer], self.tools)
        if text.startswith(self.prompt):
            return text.removeprefix(self.prompt)
        # Earlier turns may look different once an answer follows: Mistral's template then drops the system text.
        header = self._after_history(None)
        text = self._after_history(answer)
        return text.removeprefix(header) if text.startswith(header) else None

    def _from_content(self, answer: Message) -> str:
        """The finished turn, from the place where its content goes."""
        header, found, _ = self._after_history({"role": "assistant", "content": _MARK}).partition(_MARK)
        text = self._after_history(answer)
        if not found or not text.startswith(header):
            raise UserError("the chat template shows this answer in a form that cannot follow its generation prompt")
        return text.removeprefix(header)

    def _after_history(self, answer: Message | None) -> str:
        """What follows the text of the history's last message: the answer's turn, or else the generation prompt."""
        *earlier, last = self.history
        messages = [*earlier, last | {"content": (last["content"] or "") + _MARK}]
        if answer is not None:
            messages.append(answer)
        text = self.template.render(messages, self.tools, prompt=answer is None)
        before, found, after = text.partition(_MARK)
        return after if found else before

    def _check_calls(self, answer: Message) -> None:
        """Raise UserError if the template drops a call, and note it if it drops the text beside them."""
        if self.template.call_form is None:
            self.left_out.add(CALLS_AS_TEXT)
            return
        content = self._take_reasoning(answer)[1]["content"].strip()
        calls = [
            call | {"function": call["function"] | {"name": f"{_MARK}{number}_"}}
            for number, call in enumerate(answer["tool_calls"])
        ]
        marked = answer | {"tool_calls": calls}
        if content:
            marked["content"] = f"{answer['content']}{_MARK}_"
        text = self.template.render([*self.history, marked], self.tools)
        if any(call["function"]["name"] not in text for call in calls):
            raise UserError("the chat template leaves out a tool call")
        if content and f"{_MARK}_" not in text:
            self.left_out.add(CONTENT_LEFT_OUT)

    def _prompt_without_tools(self) -> str | None:
        try:
            return self.template.render(self.history, None, prompt=True)
        except ValueError:
            return None


def _without_reasoning(answer: Message) -> Message:
    return {key: value for key, value in answer.items() if key != "reasoning_content"}
