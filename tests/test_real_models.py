"""Real weights from the hub, on the tuned path."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from eagle import DataConfig, Engine, HeadConfig, TargetConfig, TrainConfig, train
from eagle.checkpoints import Checkpoint
from eagle.config import DEFAULT_TARGET
from eagle.methods.autoregressive.drafter import AutoregressiveDrafter
from tests import tiny
from tests.scripted import with_drafter

NEW = 20


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (DEFAULT_TARGET, "What is the capital of France?"),
        ("openai-community/gpt2", "The capital of France is"),
    ],
)
def test_greedy_output_equals_transformers_with_a_trained_a_random_and_an_always_wrong_head(name, text, tmp_path):
    (tmp_path / "prompts.txt").write_text(f"{text}\nName three colours.\n")
    data = DataConfig(path=str(tmp_path / "prompts.txt"), online=False, max_new_tokens=NEW)
    settings = TargetConfig(name, device="cpu")
    result = train(
        tmp_path / "run", settings, HeadConfig(draft_vocab_size=512), data, TrainConfig(max_steps=40, evaluations=1)
    )
    target = result.target
    assert Checkpoint(result.head).config["torch_dtype"] == ("bfloat16" if name == DEFAULT_TARGET else "float32")
    trained, random = Engine(target, Checkpoint(result.head).load(target)), Engine(target, tiny.head(target))
    prompts = [trained.encode(text), trained.encode("Why is the sky blue?")]
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = [tiny.greedy(stock, prompt, NEW) for prompt in prompts]

    def decode(engine, **settings):
        found = engine.generate(prompts, max_new_tokens=NEW, **settings)
        assert [generation.token_ids for generation in found] == expected
        return found

    assert decode(trained, mode="chain", depth=5)[0].acceptance_length > 2.5
    decode(trained, mode="dynamic_tree", nodes=12, batch_size=2, lookup=True)
    decode(random, mode="chain")

    class AlwaysWrong(AutoregressiveDrafter):
        def propose(self, inputs, tree, budget):
            tree = super().propose(inputs, tree, budget)
            tree.tokens[:, 1:] = 7
            return tree

    assert all(7 not in answer for answer in expected)
    wrong = Engine(target, with_drafter(trained.head, AlwaysWrong))
    assert {generation.acceptance_length for generation in decode(wrong, mode="chain")} == {1}
