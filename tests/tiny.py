"""Tiny random models of the real transformers classes, and independent references to test against."""

import contextlib
import copy
import functools
import random
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from eagle import HeadConfig, TargetConfig
from eagle.data.samples import Sample
from eagle.data.writer import compute_features
from eagle.methods import derive_architecture, new_head
from eagle.target import Target
from eagle.training.batches import pack

START, END = 256, 257
VOCAB = 264  # a little more than the tokenizer has, as in real models
CHATML = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tokenizer(template=CHATML):
    """One token a byte, and two markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def model(family="llama", seed=0, **changes):
    """Every norm gets random weights: with all ones, a forgotten norm would go unseen."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": None,
    } | changes
    torch.manual_seed(seed)
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), attn_implementation="eager")
    with torch.no_grad():
        for parameter in made.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return made.eval()


def target(stock, template=CHATML, **settings):
    """A target made from a copy, so that `stock` stays a reference."""
    settings = TargetConfig(**{"pack": False, "device": "cpu"} | settings)
    return Target(copy.deepcopy(stock), tokenizer(template), settings)


def save(stock, folder, template=CHATML):
    stock.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def head(target, seed=0, **settings):
    """A random head in which no weight is at a neutral value."""
    torch.manual_seed(seed)
    made = new_head(derive_architecture(HeadConfig(**settings), target.config), target, torch.rand(target.vocab_size))
    return shake(made)


@torch.no_grad()
def shake(module):
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.05))
    return module


def prompts(count, seed=0, longest=30, vocab=256):
    rng = random.Random(seed)
    return [[rng.randrange(vocab) for _ in range(rng.randint(1, longest))] for _ in range(count)]


def greedy(stock, prompt, count, **settings):
    """transformers' own answer."""
    tokens = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0} | settings
    return stock.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)[0, len(prompt) :].tolist()


@contextlib.contextmanager
def passes_of(target):
    """A list that gets, for each pass of the target, how many tokens each of its sequences had."""
    passes = []
    forward = target.forward

    def noting(tokens, cache, metadata, taps=()):
        passes.append(list(metadata.counts))
        return forward(tokens, cache, metadata, taps)

    with mock.patch.object(target, "forward", noting):
        yield passes


def answer_start(sample):
    """Where a sample's last answer begins."""
    return len(sample.mask) - sample.mask[::-1].index(False)


def packed(target, head, texts, answer_starts=None):
    """A training batch of these token lists, each supervised from its answer's start."""
    taps = list(dict.fromkeys([*head.arch.taps, target.final_tap]))
    samples = [
        Sample(
            "test", text, [i >= start for i in range(len(text))], compute_features(target, text, taps, torch.float32)
        )
        for text, start in zip(texts, answer_starts or [0] * len(texts), strict=True)
    ]
    return pack(samples, head.arch.taps, target)


@functools.cache
def reciter(answer):
    """A model that answers "hello" with this text, and the text."""
    stock, coder = model(num_hidden_layers=1, initializer_range=0.02), tokenizer()
    messages = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": answer}]
    tokens, optimiser = (
        torch.tensor([coder.apply_chat_template(messages)["input_ids"]]),
        torch.optim.Adam(stock.parameters(), 1e-2),
    )
    for _ in range(120):
        stock(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return stock, answer
