"""Each family, as a tiny random model of its real class: capture, train, then tree decoding."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, T5Config
from transformers.masking_utils import create_causal_mask

from eagle import DataConfig, Engine, HeadConfig, TargetConfig, TrainConfig, train
from eagle.backends import cpu
from eagle.checkpoints import Checkpoint
from eagle.data.store import Store
from eagle.target import Target, bridge, load_target
from tests import tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 128}
WINDOW = {"sliding_window": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral": ("mistral", WINDOW),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | WINDOW | {"use_sliding_window": True, "shared_expert_intermediate_size": 32}),
    "gemma2": ("gemma2", WINDOW | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "phi3": ("phi3", {}),
    "phi": ("phi", {}),
    "granite": ("granite", {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1}),
    "cohere": ("cohere", {"logit_scale": 0.25}),
    "opt": ("opt", {"num_key_value_heads": None, "ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.1}),
    "neox": ("gpt_neox", {"num_key_value_heads": None}),
    "gpt2": ("gpt2", {"num_key_value_heads": None}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_head_trains_and_tree_decoding_equals_generate(name, tmp_path):
    family, changes = FAMILIES[name]
    stock = tiny.model(family, num_hidden_layers=4, **changes)
    target = tiny.target(stock, pack=True)
    data = DataConfig(limit=8, heldout=2, max_new_tokens=20, max_length=64, dtype="float32")
    settings = TrainConfig(max_steps=25, precision="float32", losses={"greedy_ce": 1}, optimiser="muon", evaluations=1)
    result = train(tmp_path, target, data=data, train=settings)

    store = Store(tmp_path / "store")
    sample = store.train.read(0, store.taps)
    with torch.no_grad():
        own = stock(torch.tensor([sample.tokens[:-1]]), output_hidden_states=True)
    torch.testing.assert_close(
        sample.features, torch.cat([own.hidden_states[tap][0] for tap in store.taps], -1), atol=2e-4, rtol=1e-4
    )
    teacher = target.finish_logits(torch.nn.functional.linear(sample.features[:, -64:], *target.output_weights()))
    torch.testing.assert_close(teacher, own.logits[0], atol=2e-4, rtol=1e-4)

    prompts = [sample.tokens[: tiny.answer_start(sample)], *tiny.prompts(3)]
    engine = Engine(target, Checkpoint(result.head).load(target))
    found = engine.generate(prompts, mode="dynamic_tree", nodes=16, depth=4, batch_size=3, max_new_tokens=20)
    assert [generation.token_ids for generation in found] == [tiny.greedy(stock, prompt, 20) for prompt in prompts]
    assert found[0].acceptance_length > 1.3
    assert target.backend.tuning.recorded == (cpu.SUPPORTED and name not in ("mixtral", "qwen2_moe"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bloom", {}),
    ],
)
def test_a_model_that_cannot_verify_a_tree_is_refused_by_name(family, changes):
    stock = tiny.model(family, num_hidden_layers=2, **changes)
    with pytest.raises(ValueError, match=rf"\({type(stock).__name__}\) cannot be a target"):
        tiny.target(stock)


LONG_PROMPT = list(range(30, 70))
PAST_THE_CHECK = 24  # the load-time check is too short to see a rule that starts here


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", {}, [None, None]),
        ("olmo2", {}, [None, None]),
        ("granite", {}, [None, None]),
        ("moshi", {"ffn_dim": 128}, [None, None]),
        ("mistral", {}, [PAST_THE_CHECK] * 2),
        ("gemma2", {"head_dim": 16}, [PAST_THE_CHECK, None]),
    ],
)
def test_a_window_in_the_config_applies_only_where_the_model_applies_it(family, changes, windows):
    stock = tiny.model(family, num_hidden_layers=2, sliding_window=PAST_THE_CHECK, **changes)
    with mock.patch.object(bridge.log, "warning") as warning:
        target = tiny.target(stock)
    assert [spec.window for spec in target.specs] == windows
    found = Engine(target, tiny.head(target)).generate(LONG_PROMPT, mode="static_tree", max_new_tokens=10).token_ids
    assert found == tiny.greedy(stock, LONG_PROMPT, 10, use_cache=False)
    # generate's cache drops tokens by the config's window, even where the model attends to them.
    assert warning.called == (found != tiny.greedy(stock, LONG_PROMPT, 10))


SPARSE = {
    "index_topk": PAST_THE_CHECK,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "index_n_heads": 2,
    "index_head_dim": 16,
}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("deepseek_v32", SPARSE, "`indices`"),
        ("glm_moe_dsa", SPARSE, "`indices`"),
        ("doge", {"keep_window_size": PAST_THE_CHECK}, "a mask or bias of the model's own"),
    ],
)
def test_a_model_that_gives_its_attention_something_more_is_refused_by_name(family, changes, cause):
    stock = tiny.model(family, num_hidden_layers=2, **changes)
    with pytest.raises(ValueError, match=rf"\({type(stock).__name__}\) cannot be a target: .*{cause}"):
        tiny.target(stock)


@pytest.mark.parametrize(
    "rule",
    [
        lambda batch, head, query, key: query // 32 == key // 32,
        lambda batch, head, query, key: (query - key < 32) | (key < 4),
    ],
    ids=["chunks", "a window and the first tokens"],
)
def test_a_mask_that_is_not_a_sliding_window_is_refused(rule, monkeypatch):
    masked = partial(create_causal_mask, and_mask_function=rule)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", masked)
    with pytest.raises(ValueError, match="neither causal nor a causal sliding window"):
        tiny.target(tiny.model(num_hidden_layers=1))


@pytest.mark.parametrize("first", ["tokenizer", "generation config"])
def test_decoding_stops_at_the_end_token_of_the_tokenizer_or_of_the_generation_config(first):
    stock, tokenizer = tiny.model(num_hidden_layers=1), tiny.tokenizer()
    answer = tiny.greedy(stock, [1, 2, 3], 8)
    early, late = answer[2], answer[5]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(early if first == "tokenizer" else late)
    stock.generation_config.eos_token_id = late if first == "tokenizer" else [early]
    expected = tiny.greedy(stock, [1, 2, 3], 8, eos_token_id=[early, late])
    found = Engine(Target(stock, tokenizer, TargetConfig(pack=False))).generate([1, 2, 3], max_new_tokens=8)
    assert (found.token_ids, found.finish_reason) == (expected, "end")
    assert len(expected) == 3


def test_the_load_time_check_catches_a_pass_that_is_silently_wrong(monkeypatch):
    stock = tiny.model("qwen2_moe", num_hidden_layers=4, **FAMILIES["qwen2_moe"][1])
    connect = bridge.connect

    def without_windows(*given):
        specs, layers = connect(*given)
        return [replace(spec, window=None) for spec in specs], layers

    monkeypatch.setattr(bridge, "connect", without_windows)
    with pytest.raises(ValueError, match="differ from its own forward pass"):
        tiny.target(stock)


def test_encoder_decoders_and_quantised_models_are_refused_before_any_weights_are_read(tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(ValueError, match="t5 is an encoder-decoder"):
        load_target(TargetConfig(str(tmp_path / "t5")))
    AutoConfig.for_model("llama", quantization_config={"quant_method": "gptq", "bits": 4}).save_pretrained(
        tmp_path / "q"
    )
    with pytest.raises(ValueError, match="is quantised"):
        load_target(TargetConfig(str(tmp_path / "q")))


@pytest.mark.parametrize(
    ("rotary", "limit"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 512),
        (
            {
                "rope_type": "longrope",
                "short_factor": [1.0] * 8,
                "long_factor": [4.0] * 8,
                "original_max_position_embeddings": 128,
            },
            128,
        ),
        (YARN | {"original_max_position_embeddings": 512}, 2048),
    ],
)
def test_the_context_ends_where_rotary_would_start_to_depend_on_other_sequences(rotary, limit):
    assert (
        tiny.target(tiny.model(num_hidden_layers=1, rope_parameters={"rope_theta": 1e4} | rotary)).max_positions
        == limit
    )


@pytest.mark.parametrize(("rounded", "bits"), [(torch.bfloat16, 16), (torch.float16, 16), (torch.float32, 32)])
def test_weights_are_packed_in_16_bits_only_where_that_changes_nothing(rounded, bits):
    stock = tiny.model(num_hidden_layers=2).to(rounded).float()
    stock.model.rotary_emb = tiny.model(num_hidden_layers=2).model.rotary_emb
    target = tiny.target(stock, pack=True)
    target.prepare()
    if not target.backend.describe():
        pytest.skip("this CPU has no packed kernels")
    assert target.backend.describe() == [f"packed {bits}-bit weights", "recorded passes"]
    found = target.logits(target.read(list(range(9)), [target.final_tap])[1])
    torch.testing.assert_close(found, stock(torch.arange(9)[None]).logits[0], atol=2e-5, rtol=0)


def test_a_16_bit_target_decodes_with_an_fp32_head(trained):
    engine = Engine.from_pretrained(trained, TargetConfig(dtype="bfloat16", device="cpu"))
    assert engine.prepared_head.module.dtype == torch.bfloat16
    found = engine.generate(["a", "b", "c", "d", "e"], mode="chain", max_new_tokens=24)
    assert sum(round_.head for generation in found for round_ in generation.rounds) > 5


def test_device_map_with_disk_offload_captures_trains_and_decodes(stock, target_folder, tmp_path):
    placed = {"model.embed_tokens": "disk", "model.rotary_emb": "cpu", "model.norm": "cpu", "lm_head": "disk"}
    placed |= {f"model.layers.{layer}": "disk" if layer % 3 == 2 else "cpu" for layer in range(8)}
    offloaded = TargetConfig(target_folder, device="cpu", device_map=placed, offload_folder=str(tmp_path / "offload"))
    data = DataConfig(limit=4, heldout=0, max_new_tokens=8, max_length=48, dtype="float32")
    heads = []
    for name, settings in (("offloaded", offloaded), ("whole", TargetConfig(target_folder, device="cpu", pack=False))):
        result = train(
            tmp_path / name, settings, HeadConfig("eagle1"), data, TrainConfig(max_steps=3, precision="float32")
        )
        assert result.target.output.weight.is_meta == (name == "offloaded")
        heads.append(Checkpoint(result.head).load(result.target))
        found = Engine(result.target, heads[-1]).generate([1, 2, 3], mode="static_tree", max_new_tokens=8)
        assert found.token_ids == tiny.greedy(stock, [1, 2, 3], 8)
    torch.testing.assert_close(heads[0].state_dict(), heads[1].state_dict(), atol=1e-4, rtol=0)
