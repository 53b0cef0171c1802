"""The target answers conversations turn by turn."""

from collections.abc import Callable, Sequence
from itertools import count

from eagle.data.conversations import Conversation
from eagle.decoding import Generation
from eagle.decoding.sampling import derive_seed
from eagle.target.chat import Chat

# (prompts as token ids, a seed for each) -> their generations
Generate = Callable[[list[list[int]], list[int]], list[Generation]]


def answer(conversations: Sequence[Conversation], chat: Chat, generate: Generate, seed: int) -> list[list[Generation]]:
    """The turns of each conversation, with every answer replaced by the target's before the next is asked.

    A tool call is kept as given, since the result that follows belongs to it. A turn that fails has its
    `error` set and is its conversation's last.
    """
    histories = [[dict(message) for message in conversation.messages] for conversation in conversations]
    slots = [[i for i, message in enumerate(history) if message["role"] == "assistant"] for history in histories]
    turns: list[list[Generation]] = [[] for _ in conversations]
    for turn in count():
        live = [
            i for i, done in enumerate(turns) if len(done) == turn < len(slots[i]) and not (done and done[-1].error)
        ]
        if not live:
            break
        prompts = {}
        for index in live:
            *history, given = histories[index][: slots[index][turn] + 1]
            tools = conversations[index].tools
            try:
                prompt = chat.prompt_ids(history, tools)
                if given.get("tool_calls"):
                    turns[index].append(Generation(prompt, chat.answer_ids(history, given, tools)))
                else:
                    prompts[index] = prompt
            except ValueError as error:
                turns[index].append(Generation([], finish_reason="error", error=str(error)))
        seeds = [derive_seed(seed, index, turn) for index in prompts]
        for index, generation in zip(prompts, generate(list(prompts.values()), seeds), strict=True):
            turns[index].append(generation)
            histories[index][slots[index][turn]] = {"role": "assistant", "content": generation.text}
    return turns
