"""Loading is strict, and every layout keeps the logits."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, Qwen2Config
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from eagle import Engine, HeadConfig, TargetConfig
from eagle.checkpoints import Checkpoint, save_head
from eagle.checkpoints.export import export
from eagle.methods import build_head, derive_architecture, method_of
from eagle.methods.tensors import with_vocabulary_maps
from tests import paper, tiny

TEXT = list(range(60, 70))
SHAPE = {
    "model_type": "llama",
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": tiny.VOCAB,
}


def logits(head, target):
    """[3, vocabulary]: a chain drafted after TEXT[:7]."""
    batch = tiny.packed(target, head, [TEXT])
    return head.logits(head.unroll(batch, 3))[:, 5]


def published_shapes(
    eagle3, width, full, mlp, heads, kv_heads, head_dim, vocab, draft_vocab, biases=(), embedding=False
):
    """The tensors of the original authors' layout."""
    layer, reads = ("midlayer", 2 * width) if eagle3 else ("layers.0", width)
    shapes = {
        "fc.weight": (width, 3 * full if eagle3 else 2 * width),
        f"{layer}.self_attn.q_proj.weight": (heads * head_dim, reads),
        f"{layer}.self_attn.k_proj.weight": (kv_heads * head_dim, reads),
        f"{layer}.self_attn.v_proj.weight": (kv_heads * head_dim, reads),
        f"{layer}.self_attn.o_proj.weight": (width, heads * head_dim),
        f"{layer}.mlp.gate_proj.weight": (mlp, width),
        f"{layer}.mlp.up_proj.weight": (mlp, width),
        f"{layer}.mlp.down_proj.weight": (width, mlp),
        f"{layer}.post_attention_layernorm.weight": (width,),
    }
    if eagle3:
        shapes |= {f"{name}.weight": (width,) for name in (f"{layer}.input_layernorm", f"{layer}.hidden_norm", "norm")}
        shapes |= {"lm_head.weight": (draft_vocab, width), "d2t": (draft_vocab,), "t2d": (vocab,)}
    for name in list(shapes):
        if any(name.endswith(f"{part}.weight") for part in biases):
            shapes[name.replace("weight", "bias")] = shapes[name][:1]
    return shapes | ({"embed_tokens.weight": (vocab, width)} if embedding else {})


def foreign(eagle3=True, width=64, **options):
    """The config and tensors of a head made elsewhere."""
    torch.manual_seed(1)
    shapes = published_shapes(eagle3, width, 64, 96, width // 16, 2, 16, tiny.VOCAB, 30, **options)
    tensors = {name: torch.randn(shape) * (0.1 if len(shape) > 1 else 1) for name, shape in shapes.items()}
    config = SHAPE | {"architectures": ["LlamaForCausalLM"], "hidden_size": width, "num_attention_heads": width // 16}
    config |= {"num_hidden_layers": 1, "max_position_embeddings": 2048, "tie_word_embeddings": False, "use_cache": True}
    if eagle3:
        tensors |= {
            "d2t": torch.arange(30) * 2,
            "t2d": (torch.arange(tiny.VOCAB) % 3 == 0) & (torch.arange(tiny.VOCAB) < 90),
        }
        config |= {"draft_vocab_size": 30} | ({"target_hidden_size": 64} if width != 64 else {})
    return config, tensors


def write(folder, config, tensors, file="model.safetensors", sharded=False):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    stem, suffix = file.split(".")
    places = {name: f"{stem}-0000{n % 2}-of-00002.{suffix}" if sharded else file for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        (torch.save if suffix == "bin" else save_file)(
            {n: t for n, t in tensors.items() if places[n] == shard}, folder / shard
        )
    if sharded:
        (folder / f"{file}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


FOREIGN = {
    "eagle1": {"eagle3": False},
    "eagle1 with fc bias and an embedding": {"eagle3": False, "biases": ["fc"], "embedding": True},
    "eagle1 for qwen2": {"eagle3": False, "biases": ["fc", "q_proj", "k_proj", "v_proj"]},
    "eagle3": {},
    "eagle3 with an embedding": {"embedding": True},
    "narrow eagle3": {"width": 32, "embedding": True},
}


@pytest.mark.parametrize(
    ("file", "sharded"), [("pytorch_model.bin", False), ("pytorch_model.bin", True), ("model.safetensors", True)]
)
@pytest.mark.parametrize("kind", FOREIGN)
def test_the_original_layout_loads_with_the_papers_logits(stock, target, tmp_path, kind, file, sharded):
    config, tensors = foreign(**FOREIGN[kind])
    head = Checkpoint(write(tmp_path, config, tensors, file, sharded)).load(target)
    expected = paper.draft_logits(tensors, config, stock, TEXT[:7], TEXT[7:9])
    torch.testing.assert_close(logits(head, target), expected, atol=1e-4, rtol=1e-4)


def test_specforge_counts_layer_outputs_and_speculators_layer_inputs(stock, target, tmp_path):
    config, tensors = foreign()
    key = "eagle_aux_hidden_state_layer_ids"
    expected = paper.draft_logits(tensors, config | {key: [1, 3, 6], "rope_theta": 500}, stock, TEXT[:7], TEXT[7:9])
    layer = config | {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}
    specforge = layer | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_config": {key: [0, 2, 5], "use_aux_hidden_state": True},
    }
    speculators = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        key: [1, 3, 6],
        "norm_before_residual": False,
    }
    speculators |= {
        "draft_vocab_size": 30,
        "target_hidden_size": None,
        "speculators_config": {"verifier": {"name_or_path": "a/b"}},
    }
    renamed = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    for folder in (write(tmp_path / "forge", specforge, tensors), write(tmp_path / "lators", speculators, renamed)):
        torch.testing.assert_close(logits(Checkpoint(folder).load(target), target), expected, atol=1e-4, rtol=1e-4)
    assert Checkpoint(tmp_path / "lators").target_settings(TargetConfig()).name == "a/b"
    with pytest.raises(ValueError, match=r"give target\.name"):
        Engine.from_pretrained(tmp_path / "forge")


def test_an_embedding_or_output_layer_is_shared_only_when_equal_in_value(target, tmp_path):
    config, tensors = foreign(eagle3=False)
    same = {"embed_tokens.weight": target.embedding.weight.half(), "lm_head.weight": target.output.weight.clone()}
    assert set(Checkpoint(write(tmp_path, config, tensors | same)).load(target).shared) == {"embed_tokens", "lm_head"}
    for tensor in same.values():
        tensor[-1, -1] += 0.01
    assert not Checkpoint(write(tmp_path, config, tensors | same)).load(target).shared


@pytest.mark.parametrize("old_layout", [True, False])
def test_llama3_rotary_scaling_is_read_from_either_config_layout(target, tmp_path, old_layout):
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    rotary = (
        {"rope_theta": 1e6, "rope_scaling": scaling}
        if old_layout
        else {"rope_parameters": scaling | {"rope_theta": 1e6}}
    )
    config, tensors = foreign()
    head = Checkpoint(write(tmp_path / "in", config | rotary, tensors)).load(target)
    save_head(head.bfloat16(), target, tmp_path / "out")
    expected = LlamaRotaryEmbedding(LlamaConfig(head_dim=16, rope_parameters=scaling | {"rope_theta": 1e6})).inv_freq
    for tables in (
        head._rotary[0],
        Checkpoint(tmp_path / "out").load(target)._rotary[0],
        LlamaRotaryEmbedding(LlamaConfig.from_pretrained(tmp_path / "out")),
    ):
        assert torch.equal(tables.inv_freq, expected)


@pytest.mark.parametrize(
    ("config_changes", "tensor_changes", "message"),
    [
        ({}, {"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({}, {"midlayer.hidden_norm.weight": None}, "lacks the tensor midlayer.hidden_norm.weight"),
        ({}, {"d2t": None}, "lacks the tensor d2t"),
        ({}, {"input_norm.weight": torch.ones(192)}, "unexpected tensor input_norm.weight"),
        ({}, {"fc.weight": torch.ones(64, 128)}, r"fc.weight has shape \[64, 128\], not \[64, 192\]"),
        ({}, {"norm.weight": torch.full([64], torch.nan)}, "norm.weight has values .* not finite"),
        ({}, {"d2t": torch.arange(30) * 3}, "d2t and t2d name different tokens"),
        ({}, {"d2t": torch.arange(30) * 9}, "d2t does not hold offsets"),
        ({"fc_norm": True}, {}, r"lacks the tensor fc_norm\.0\.weight"),
        ({"gated_residual": True}, {}, "unknown gated_residual=True"),
        ({"hidden_act": "gelu"}, {}, "hidden_act=gelu"),
        ({"parallel_drafting": True}, {}, "parallel_drafting=True"),
        ({"rope_scaling": {"type": "spiral"}}, {}, "spiral"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, {}, "from 0 to 7"),
        ({"vocab_size": 300}, {}, "vocabulary of 300, and this target's is 264"),
        ({"target_hidden_size": 96}, {}, "width of 96, and this target's is 64"),
        ({"drafthead": {"format_version": 99}}, {}, "format version 99"),
    ],
)
def test_loading_is_strict_and_names_the_cause(target, tmp_path, config_changes, tensor_changes, message):
    config, tensors = foreign()
    tensors = {name: tensor for name, tensor in (tensors | tensor_changes).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        Checkpoint(write(tmp_path, config | config_changes, tensors)).load(target)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(target, tmp_path):
    write(tmp_path, foreign()[0], {"fc.weight": Touch(tmp_path / "ran")}, "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        Checkpoint(tmp_path).load(target)
    assert not (tmp_path / "ran").exists()


def test_a_target_of_the_same_shape_but_other_weights_gets_a_warning(trained, caplog):
    Engine.from_pretrained(trained, TargetConfig(dtype="bfloat16", device="cpu"))
    assert "other weights" not in caplog.text
    Checkpoint(trained).load(tiny.target(tiny.model(seed=1)))
    assert "other weights" in caplog.text


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_the_head_of_an_engine_with_a_packed_target_is_saved_whole(stock, tmp_path, kind):
    target = tiny.target(stock, pack=True)
    head = tiny.head(target, kind=kind, hidden_size=32)
    original = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    save_head(head, target, tmp_path / "before")

    engine = Engine(target, head)
    engine.generate(TEXT, mode="chain", max_new_tokens=4)
    assert engine.prepared_head.backend.packing
    save_head(engine.head, engine.target, tmp_path / "after")

    loaded = Checkpoint(tmp_path / "after").load(tiny.target(stock))
    torch.testing.assert_close(loaded.state_dict(), original, atol=0, rtol=0)
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "after" / name).read_bytes() == (tmp_path / "before" / name).read_bytes()


EXPORTS = [
    *((format, {"draft_vocab_size": 30}, {}) for format in ("vllm", "sglang", "speculators")),
    *((format, {"layers": 2, "taps": [0, 3, 5, 7]}, {}) for format in ("vllm", "sglang", "speculators")),
    *(
        (format, {"hidden_size": 32, "fc_norm": False, "norm_output": False}, {})
        for format in ("vllm", "sglang", "original")
    ),
    *(
        (format, {"kind": "eagle1"}, {"qkv_bias": bias})
        for format in ("vllm", "sglang", "original")
        for bias in (False, True)
    ),
    *((format, {"kind": "eagle1"}, {"fc_bias": True}) for format in ("sglang", "original")),
    ("speculators", {"norm_before_fc": True, "norm_before_residual": True}, {"qk_norm": True, "window": 4}),
]


def saved(target, folder, settings, changes):
    head = tiny.head(target, **settings)
    changed = tiny.shake(build_head(replace(head.arch, **changes)))
    changed.d2t.copy_(head.d2t)
    changed.attach(target)
    save_head(changed, target, folder, heldout={"acceptance_length": 1.75, "depth": 5}, recipe={"unroll": 3})
    return changed


@pytest.mark.parametrize(("format", "settings", "changes"), EXPORTS, ids=str)
def test_a_round_trip_through_each_format_keeps_the_logits(target, target_folder, tmp_path, format, settings, changes):
    head = saved(target, tmp_path / "head", settings, changes)
    export(tmp_path / "head", format, tmp_path / "out", target_folder)
    torch.testing.assert_close(logits(Checkpoint(tmp_path / "out").load(target), target), logits(head, target))
    # What other engines read must be enough, without our own record.
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    del config["drafthead"]
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(logits(Checkpoint(tmp_path / "out").load(target), target), logits(head, target))
    card = (tmp_path / "out" / "README.md").read_text()
    assert all(fact in card for fact in (target_folder, "unroll: 3", "1.75 on answers held out", "```sh"))


def test_each_engine_gets_the_conventions_that_it_reads(target, target_folder, tmp_path):
    def exported(format, settings, **changes):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        saved(target, tmp_path / "head", settings, changes)
        export(tmp_path / "head", format, tmp_path / "out", target_folder)
        return json.loads((tmp_path / "out" / "config.json").read_text()), load_file(
            tmp_path / "out" / "model.safetensors"
        )

    key = "eagle_aux_hidden_state_layer_ids"
    config, tensors = exported("sglang", {"layers": 2})
    assert (config[key], config["eagle_config"][key]) == ([2, 4, 5], [1, 3, 4])
    assert "layers.1.hidden_norm.weight" in tensors
    config, tensors = exported("sglang", {"kind": "eagle1"}, qkv_bias=True)
    assert (config["architectures"], tensors["fc.bias"].any()) == (["Qwen2ForCausalLMEagle"], False)
    config, tensors = exported("speculators", {})
    assert torch.equal(tensors["embed_tokens.weight"], target.embedding.weight)
    assert (config["norm_before_residual"], config["transformer_layer_config"]["rope_theta"]) == (False, 10000)
    with pytest.raises(ValueError, match="is not empty"):
        export(tmp_path / "head", "vllm", tmp_path / "out", target_folder)


@pytest.mark.parametrize(
    ("format", "settings", "changes", "reason"),
    [
        *(
            (format, {"kind": "eagle1", "hidden_size": 32}, {}, "projection back up")
            for format in ("vllm", "sglang", "original")
        ),
        ("vllm", {"kind": "eagle1"}, {"fc_bias": True}, "drops the bias of fc"),
        ("sglang", {"norm_before_residual": True}, {}, "no norm_before_residual"),
        ("sglang", {}, {"own_embedding": True}, "replace the head's own embedding"),
        ("speculators", {"hidden_size": 32}, {}, "narrower than its target"),
        ("speculators", {"kind": "eagle1"}, {}, "EAGLE-3 heads only"),
        ("original", {}, {}, "no fc_norm or norm_output"),
        ("original", {"taps": [1, 2, 3]}, {}, "taps are fixed"),
    ],
)
def test_an_export_that_would_draft_worse_is_refused(
    target, target_folder, tmp_path, format, settings, changes, reason
):
    saved(target, tmp_path / "head", settings, changes)
    with pytest.raises(ValueError, match=reason):
        export(tmp_path / "head", format, tmp_path / "out", TargetConfig(target_folder, device="cpu"))
    assert not (tmp_path / "out").exists()


LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
}
QWEN2_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
PLAIN = {"draft_vocab_size": 32000, "fc_norm": False, "norm_output": False}


@pytest.mark.parametrize(
    ("config", "settings", "changes", "expected"),
    [
        (
            LlamaConfig(**LLAMA_8B),
            {"kind": "eagle1"},
            {},
            published_shapes(False, 4096, 4096, 14336, 32, 8, 128, 128256, 0),
        ),
        (LlamaConfig(**LLAMA_8B), PLAIN, {}, published_shapes(True, 4096, 4096, 14336, 32, 8, 128, 128256, 32000)),
        (
            LlamaConfig(**LLAMA_70B),
            PLAIN | {"hidden_size": 6144, "intermediate_size": 16384},
            {},
            published_shapes(True, 6144, 8192, 16384, 48, 8, 128, 128256, 32000, embedding=True),
        ),
        (
            Qwen2Config(**QWEN2_7B),
            {"kind": "eagle1"},
            {"fc_bias": True, "qkv_bias": True},
            published_shapes(False, 3584, 3584, 18944, 28, 4, 128, 152064, 0, ["fc", "q_proj", "k_proj", "v_proj"]),
        ),
    ],
    ids=["8B eagle1", "8B eagle3", "narrow 70B", "Qwen2-7B"],
)
def test_heads_of_the_published_sizes_have_the_published_tensors(config, settings, changes, expected):
    arch = replace(derive_architecture(HeadConfig(**settings), config), **changes)
    with torch.device("meta"):
        tensors = build_head(arch).state_dict()
    tensors = with_vocabulary_maps(tensors | {"d2t": torch.zeros(arch.draft_vocab_size, dtype=torch.long)}, arch)
    layout = method_of(arch.kind).layout
    assert {layout.disk_name(name, arch): tuple(tensor.shape) for name, tensor in tensors.items()} == expected
