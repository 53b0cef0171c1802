"""Small chat templates that behave as well-known models' do, each with a statement of what that model writes."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

WORDS = ["the", "sky", "is", "blue", "because", "light", "scatters", "Why", "42", "café", "a<b", "[x]", "so,", "done."]


def train_tokenizer(prefix_space=None):
    """Byte-level BPE, or with `prefix_space` ("first" or "always") BPE as SentencePiece models have it."""
    core = Tokenizer(models.BPE())
    if prefix_space:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix_space, split=False)
        core.decoder = decoders.Metaspace(prepend_scheme=prefix_space)
        alphabet = [*map(chr, range(33, 127)), *"\r\n\té▁｜\ue000"]
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    corpus = [*WORDS, *(f" {word}" for word in WORDS), "\n\n", " <", "<|", "|>", "> ", "user", "system", "start"]
    core.train_from_iterator(corpus, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return core


@dataclass(frozen=True)
class Family:
    template: str
    special: tuple[str, ...]  # the first is the start token
    ends: tuple[str, ...]
    writes: Callable  # (content, reasoning, function called, role of the message before) -> text
    added: tuple[str, ...] = ()  # added tokens that are not special
    prefix_space: str | None = None
    arguments: dict = field(default_factory=dict, hash=False)
    has_tools: bool = True

    @functools.cache  # noqa: B019 (the families live as long as the module)
    def tokenizer(self):
        core = train_tokenizer(self.prefix_space)
        core.add_special_tokens(list(self.special))
        core.add_tokens([AddedToken(token, normalized=False) for token in self.added])
        return PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token=self.special[0], eos_token=self.ends[0], chat_template=self.template
        )

    def end_tokens(self):
        return frozenset(self.tokenizer().convert_tokens_to_ids(list(self.ends)))


def think(reasoning):
    """How reasoning is given to a model that has no form of its own for it."""
    return f"<think>{reasoning}</think>" if reasoning else ""


# Shows reasoning only since the last user turn, and gives the final answer a block even if it is empty.
QWEN3_TEMPLATE = r"""
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
  {%- elif m.role != 'assistant' %}{{ '<|im_start|>' + m.role + '\n' + m.content }}
  {%- else %}{{ '<|im_start|>assistant\n' }}
    {%- set parts = m.content.rpartition('</think>') %}
    {%- set thought = m.reasoning_content or parts[0].replace('<think>', '') %}
    {%- if loop.index > seen.user and (thought or loop.last) %}
      {{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' }}
    {%- endif %}
    {{- parts[2].lstrip('\n') }}
    {%- for c in m.tool_calls %}{{ '<tool_call>\n' + c.function | tojson + '\n</tool_call>' }}{% endfor %}
  {%- endif %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""


def qwen3_direct(content, reasoning, function, previous):
    call = f"<tool_call>\n{json.dumps(function)}\n</tool_call>" if function else ""
    return f"{content}{call}<|im_end|>"


def qwen3(content, reasoning, function, previous):
    return f"<think>\n{reasoning}\n</think>\n\n" + qwen3_direct(content, reasoning, function, previous)


# Trims every message, always has a system turn, and shows a call in place of the content.
LLAMA3_TEMPLATE = r"""
{%- macro turn(role, text) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' + text }}<|eot_id|>{% endmacro %}
{%- set system = messages[0].content | trim if messages[0].role == 'system' else '' %}
{{- bos_token + turn('system', (tools | tojson(indent=1) if tools else '') + system) }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.tool_calls %}
    {%- set f = m.tool_calls[0].function %}
    {{- turn('assistant', {'name': f.name, 'parameters': f.arguments} | tojson) }}
  {%- elif m.role == 'tool' %}{{ turn('ipython', m.content | tojson) }}
  {%- else %}{{ turn(m.role, m.content | trim) }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""


def llama3(content, reasoning, function, previous):
    if function:
        return json.dumps({"name": function["name"], "parameters": function["arguments"]}) + "<|eot_id|>"
    return f"{think(reasoning)}{content}<|eot_id|>"


# Has no generation prompt, puts a space before an answer, and shows the system text only in a final user turn.
MISTRAL_TEMPLATE = r"""
{{- bos_token }}{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- set system = messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '' %}
    {{- '[INST] ' + system + m.content + '[/INST]' }}
  {%- elif m.tool_calls %}{{ '[TOOL_CALLS] ' + m.tool_calls | map(attribute='function') | list | tojson + eos_token }}
  {%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS] ' + m.content + '[/TOOL_RESULTS]' }}
  {%- elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}{% endif %}
{%- endfor %}"""


def mistral(content, reasoning, function, previous):
    if function:
        return f"[TOOL_CALLS] {json.dumps([function])}</s>"
    return f" {think(reasoning)}{content}</s>"


# Opens the reasoning itself, except after a tool; never shows any in a finished turn; ignores `tools`.
R1_TEMPLATE = r"""
{{- bos_token }}{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}<｜User｜>{{ m.content }}
  {%- elif m.role == 'tool' %}<｜output｜>{{ m.content }}<｜/output｜>
  {%- elif m.role == 'assistant' %}
    {%- if loop.previtem.role != 'tool' %}<｜Assistant｜>{% endif %}{{ m.content.split('</think>')[-1] }}
    {%- for c in m.tool_calls %}<｜call｜>{{ c.function.name + '\n' + c.function.arguments | tojson }}{% endfor %}
    {{- eos_token }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<｜Assistant｜><think>\n' }}{% endif %}"""


def r1(content, reasoning, function, previous):
    thought = think(reasoning) if previous == "tool" else f"{reasoning}\n</think>\n\n"
    call = f"<｜call｜>{function['name']}\n{json.dumps(function['arguments'])}" if function else ""
    return f"{thought}{content}{call}<｜end｜>"


# Refuses channel tags in a message, and ends the last answer with another token than earlier ones.
GPT_OSS_TEMPLATE = r"""
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}<|start|>functions to=assistant<|message|>{{ m.content | tojson }}<|end|>
  {%- elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
  {%- else %}
    {%- if '<|channel|>' in m.content + m.get('thinking', '') %}{{ raise_exception('channel tags') }}{% endif %}
    {%- set final = loop.last and not add_generation_prompt %}
    {%- if m.thinking and (final or m.tool_calls) %}
      {{- '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' }}
    {%- endif %}
    {%- if m.tool_calls %}
      {%- set f = m.tool_calls[0].function %}
      {{- '<|start|>assistant to=' + f.name + '<|channel|>commentary<|message|>' + f.arguments | tojson + '<|call|>' }}
    {%- else %}
      {{- '<|start|>assistant<|channel|>final<|message|>' + m.content + ('<|return|>' if final else '<|end|>') }}
    {%- endif %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


def gpt_oss(content, reasoning, function, previous):
    analysis = f"<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant" if reasoning else ""
    if function:
        arguments = json.dumps(function["arguments"])
        return f"{analysis} to={function['name']}<|channel|>commentary<|message|>{arguments}<|call|>"
    return f"{analysis}<|channel|>final<|message|>{content}<|return|>"


# Calls the assistant "model", folds the system text into the first user turn, and knows no tools.
GEMMA_TEMPLATE = r"""
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must alternate') }}{% endif %}
  {{- '<start_of_turn>' + ('user' if m.role == 'user' else 'model') + '\n' }}
  {%- if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
  {{- m.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


def gemma(content, reasoning, function, previous):
    return f"{think(reasoning)}{content}<end_of_turn>"


QWEN3_TOKENS = {
    "special": ("<|im_start|>", "<|im_end|>"),
    "ends": ("<|im_end|>",),
    "added": ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
}
MISTRAL_MARKERS = ("[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")
FAMILIES = {
    "qwen3": Family(QWEN3_TEMPLATE, writes=qwen3, **QWEN3_TOKENS),
    "qwen3 without thinking": Family(
        QWEN3_TEMPLATE, writes=qwen3_direct, arguments={"enable_thinking": False}, **QWEN3_TOKENS
    ),
    "llama3": Family(
        LLAMA3_TEMPLATE,
        special=("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        ends=("<|eot_id|>",),
        writes=llama3,
    ),
    "mistral": Family(
        MISTRAL_TEMPLATE,
        special=("<s>", "</s>", *MISTRAL_MARKERS),
        ends=("</s>",),
        writes=mistral,
        prefix_space="first",
    ),
    "r1": Family(
        R1_TEMPLATE,
        special=("<｜begin｜>", "<｜end｜>"),
        ends=("<｜end｜>",),
        writes=r1,
        added=("<｜User｜>", "<｜Assistant｜>", "<｜call｜>", "<｜output｜>", "<｜/output｜>", "<think>", "</think>"),
    ),
    "gpt-oss": Family(
        GPT_OSS_TEMPLATE,
        special=("<|start|>", "<|message|>", "<|channel|>", "<|end|>", "<|return|>", "<|call|>"),
        ends=("<|return|>", "<|call|>"),
        writes=gpt_oss,
    ),
    "gemma": Family(
        GEMMA_TEMPLATE,
        special=("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"),
        ends=("<eos>", "<end_of_turn>"),
        writes=gemma,
        added=("\n\n",),
        prefix_space="first",
        has_tools=False,
    ),
}
