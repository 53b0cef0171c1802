import json
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import Engine, HeadConfig, TrainConfig
from eagle.attention import AttentionMetadata, CacheSpans, KVCache, Span, UnrollAttention
from eagle.checkpoints import Checkpoint, save_head
from eagle.checkpoints.export import export
from eagle.methods import PreparedHead, derive_architecture, new_head
from eagle.training.losses import LOSSES, Loss
from eagle.training.objective import Objective
from eagle.training.recipe import resolve_recipe
from tests import paper, tiny

HEADS = [
    {"kind": "eagle1"},
    {"kind": "eagle1", "hidden_size": 32},
    {"kind": "eagle1", "layers": 2},
    {"kind": "eagle3", "draft_vocab_size": 64},
    {"kind": "eagle3", "hidden_size": 32, "draft_vocab_size": 64},
    {"kind": "eagle3", "fc_norm": False, "norm_output": False},
    {"kind": "eagle3", "layers": 3, "taps": [0, 7], "norm_before_fc": True, "norm_before_residual": True},
]
SCALED_OR_CAPPED = {
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
}
TEXT = tiny.prompts(1, seed=5, longest=1)[0] + list(range(40, 51))
DEPTH = 4
SLOTS = 256


def dense_attention(specs, bounds):
    return [UnrollAttention(spec, bounds) for spec in specs]


def unrolled_logits(head, target, dense):
    """[depth, row, vocabulary] for TEXT, which is packed between two other samples."""
    batch = tiny.packed(target, head, [[5, 6, 7, 8], TEXT, [9, 8, 7]])
    attention = dense_attention(head.cache_specs(), batch.bounds) if dense else None
    return head.logits(head.unroll(batch, DEPTH, attention))[:, 3 : 3 + len(TEXT) - 1]


def trained_log_probabilities(head, target, dense):
    """[depth, row, vocabulary] for TEXT, which is packed between two other samples: what training's loss is given."""
    batch = tiny.packed(target, head, [[5, 6, 7, 8], TEXT, [9, 8, 7]])
    recipe = resolve_recipe(TrainConfig(unroll=DEPTH, losses={"soft_ce": 1}, noise=0), head.arch)
    loss = mock.Mock(wraps=LOSSES.entries["soft_ce"].function)
    with (
        mock.patch("eagle.methods.autoregressive.head.unroll_attention", dense_attention) if dense else nullcontext(),
        mock.patch("eagle.training.objective.speed_up_linear_layers"),  # which would change the head
    ):
        Objective(head, target, recipe, torch.float32, {"soft_ce": Loss(loss)})(batch)
    by_label = torch.cat([call.args[0] for call in loss.call_args_list], 1).detach()
    by_row = torch.full((DEPTH, len(batch.tokens), by_label.shape[-1]), torch.nan)
    rows, exists = batch.draft_starts(DEPTH)
    for depth in range(DEPTH):
        by_row[depth, rows[depth, exists[depth]]] = by_label[depth, exists[depth]]
    return by_row[:, 3 : 3 + len(TEXT) - 1]


@torch.inference_mode()
def cached_logits(head, target, row):
    """[depth, vocabulary]: drafting step by step from one prefix of TEXT, with its tokens forced."""
    features = tiny.packed(target, head, [TEXT[: row + 2]]).features[None]
    tokens = torch.tensor([TEXT])
    head = PreparedHead(head, target)
    cache = KVCache(head.specs, SLOTS)

    def step(state, tokens, metadata):
        return head.run("step", state, tokens, metadata.positions[None], cache=cache, metadata=metadata)

    empty = CacheSpans.of([Span(0, 0, SLOTS)], target.device)
    (state,) = head.run("fuse", features)
    state, output = step(state, tokens[:, 1 : row + 2], AttentionMetadata.causal(empty, [row + 1]))
    outputs = [output[0, -1].clone()]
    prefix = CacheSpans.of([Span(0, row + 1, SLOTS)], target.device)
    for depth in range(1, DEPTH):
        visible = torch.ones(1, 1, depth, dtype=torch.bool)
        metadata = AttentionMetadata.masked(prefix, visible, torch.arange(depth)[None])
        state, output = step(state[:, -1:], tokens[:, row + depth + 1, None], metadata)
        outputs.append(output[0, 0].clone())
    return head.logits(torch.stack(outputs))


@pytest.mark.parametrize(
    ("family", "settings", "kernel"),
    [("llama", settings, kernel) for settings in HEADS for kernel in ("auto", "sdpa", "torch_flash", "dense")]
    + [
        (family, settings, "auto")
        for family in SCALED_OR_CAPPED
        for settings in ({"kind": "eagle1"}, {"kind": "eagle3"}, {"kind": "eagle3", "draft_vocab_size": 64})
    ],
    ids=str,
)
def test_trained_logits_equal_cached_logits_at_every_depth_before_and_after_saving(
    stock, family, settings, kernel, tmp_path
):
    if family in SCALED_OR_CAPPED:
        stock = tiny.model(family, num_hidden_layers=4, **SCALED_OR_CAPPED[family])
    target = tiny.target(stock, kernel=kernel)
    head = tiny.head(target, **settings)
    if head.arch.own_output and head.lm_head.weight.shape == target.output.weight.shape:
        head.lm_head.load_state_dict(target.output.state_dict())  # training leaves it so, and loading may share it
    expected = trained_log_probabilities(head, target, dense=kernel == "dense")
    save_head(head, target, tmp_path)
    loaded = Checkpoint(tmp_path).load(target)
    for module in (head, loaded):
        for row in range(len(TEXT) - DEPTH - 1):
            found = cached_logits(module, target, row).log_softmax(-1)
            torch.testing.assert_close(found, expected[:, row], atol=1e-4, rtol=1e-4)
    warm_start = trained_log_probabilities(loaded, target, dense=kernel == "dense")
    torch.testing.assert_close(warm_start, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_an_export_keeps_the_output_layer_that_was_trained_without_the_targets_scale(tmp_path):
    stock = tiny.model("granite", num_hidden_layers=4, **SCALED_OR_CAPPED["granite"])
    target = tiny.target(stock)
    head = new_head(derive_architecture(HeadConfig(), target.config), target)
    save_head(head, target, tmp_path / "head")
    # With an embedding in the file, an export for SGLang looks for what it can leave to the target.
    weights = tmp_path / "head" / "model.safetensors"
    save_file(load_file(weights) | {"embed_tokens.weight": target.embedding_table()}, weights)
    export(tmp_path / "head", "sglang", tmp_path / "export", tiny.save(stock, tmp_path / "target"))
    exported = Checkpoint(tmp_path / "export").load(target)
    torch.testing.assert_close(cached_logits(exported, target, 3), cached_logits(head, target, 3))


@pytest.mark.parametrize("settings", HEADS, ids=str)
def test_saved_heads_compute_what_the_papers_define(stock, target, settings, tmp_path):
    head = tiny.head(target, **settings)
    save_head(head, target, tmp_path)
    weights, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    for row in (0, 1, 7):
        expected = paper.draft_logits(weights, config, stock, TEXT[: row + 2], TEXT[row + 2 : row + 1 + DEPTH])
        torch.testing.assert_close(cached_logits(head, target, row), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", HEADS[:5], ids=str)
def test_a_packed_head_drafts_as_the_trained_one_does_within_8_bit_rounding(stock, settings):
    target = tiny.target(stock, pack=True, compile=None)
    target.prepare()
    head = tiny.head(target, **settings)
    expected = unrolled_logits(head, target, dense=True)[:, 5]
    assert (cached_logits(head, target, 5) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_a_full_width_head_holds_no_copy_of_the_targets_embedding(target, kind, tmp_path):
    save_head(tiny.head(target, kind=kind), target, tmp_path)
    engine = Engine(target, Checkpoint(tmp_path).load(target))
    names = set(load_file(tmp_path / "model.safetensors"))
    assert "embed_tokens.weight" not in names
    for head, output in ((engine.head, target.output), (engine.prepared_head.module, target.decoding_output)):
        assert head.shared["embed_tokens"] is target.embedding
        assert (head.shared.get("lm_head") is output) == ("lm_head.weight" not in names) == (kind == "eagle1")


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_a_narrow_head_owns_an_embedding_projected_from_the_targets(target, kind):
    head = new_head(derive_architecture(HeadConfig(kind, hidden_size=32), target.config), target)
    narrow, full = head.state_dict()["embed_tokens.weight"], target.embedding.weight
    projection = torch.linalg.lstsq(full, narrow).solution
    torch.testing.assert_close(full @ projection, narrow, atol=1e-4, rtol=0)
    torch.testing.assert_close(projection.T @ projection, torch.eye(32), atol=1e-4, rtol=0)


def test_the_head_keeps_a_head_dimension_that_is_not_width_over_heads():
    stock = tiny.model("qwen3", hidden_size=48, head_dim=32)
    target = tiny.target(stock)
    head = tiny.head(target)
    assert head.state_dict()["layers.0.self_attn.q_proj.weight"].shape == (128, 96)
    torch.testing.assert_close(
        cached_logits(head, target, 3), unrolled_logits(head, target, False)[:, 3], atol=1e-4, rtol=0
    )


def test_the_draft_vocabulary_is_the_most_frequent_tokens_as_offsets(target, tmp_path):
    counts = torch.zeros(tiny.VOCAB).index_fill(0, torch.tensor([200, 3, 7]), 5)
    for size, offsets in ((3, [3, 6, 198]), (6, [0, 0, 0, 0, 3, 195])):  # the second is filled up from id 0
        save_head(
            new_head(derive_architecture(HeadConfig(draft_vocab_size=size), target.config), target, counts),
            target,
            tmp_path,
        )
        saved = load_file(tmp_path / "model.safetensors")
        assert saved["d2t"].tolist() == offsets
        assert saved["t2d"].nonzero()[:, 0].tolist() == [j + offset for j, offset in enumerate(offsets)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 50}, "hidden_size=50 is impossible: it must be a multiple of 16"),
        ({"hidden_size": 128}, "at most the target's 64"),
        ({"draft_vocab_size": 999}, "draft_vocab_size=999 exceeds the target's 264"),
        ({"taps": [2, 4, 8]}, "from 0 to 7"),
        ({"taps": [2, 2, 5]}, "without duplicates"),
        ({"kind": "eagle1", "taps": [2]}, "left out for head=eagle1"),
    ],
)
def test_impossible_heads_are_refused(stock, settings, message):
    with pytest.raises(ValueError, match=message):
        derive_architecture(HeadConfig(**settings), stock.config)


@pytest.mark.parametrize(("layers", "taps"), [(32, (2, 16, 29)), (8, (2, 4, 5)), (4, (0, 2, 3)), (1, (0,))])
def test_default_taps_never_collide(stock, layers, taps):
    config = type(stock.config)(**stock.config.to_dict() | {"num_hidden_layers": layers})
    assert derive_architecture(HeadConfig(), config).taps == taps
