"""examples/features.py: the overview of a site's SAE, and the page of one feature."""

from types import SimpleNamespace

import _feature_page
import features
import pytest
import torch
from conftest import parse_table
from torch.testing import assert_close

import ioi_data


def test_without_a_run_the_shortest_is_named(example):
    with pytest.raises(SystemExit, match="--variants gated --cross-sections nm_out"):
        example("features")


def test_the_overview_names_a_feature_whose_page_agrees(example, smoke):
    flags = ["--site", "z8.6", "--run", "out"]
    feature, f1 = parse_table(example("features", *flags))["Pos = ABB"]
    assert float(f1) > 0.7 and (smoke / "out/features_gated_z8.6@END.png").exists()
    page = parse_table(example("features", *flags, "--feature", feature[1:]))
    assert page["Pos = ABB"][0] == f1 and "promoted" in page
    assert (smoke / f"out/feature_gated_z8.6@END_{feature[1:]}.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--feature 64", "from 0 to 63, not 64"),
        ("--feature -1", "from 0 to 63, not -1"),
        ("--site v8.6", "must be one of z9.9@END"),
        ("--names Mary", "pass only one"),
    ],
)
def test_invalid_flags_are_rejected_before_the_model_loads(example, no_model, flags, message):
    with pytest.raises(SystemExit, match=message):
        example("features", "--run", "out", *flags.split())


def test_a_dead_feature_is_reported_with_live_ones(capsys):
    choice = SimpleNamespace(variant="topk", sparsity=3, site="z9.9@END")
    assert features.show_feature(None, choice, torch.tensor([[1.0, 0, 2]]), 1) is None
    printed = capsys.readouterr().out
    assert "is dead" in printed and "2 of 3 features are live, such as [0, 2]" in printed


@pytest.mark.parametrize("site", ["q9.9@END", "k9.9@IO", "v8.6@S2"])
def test_a_planted_feature_has_the_expected_page(tokenizer, site):
    prompts = ioi_data.sample(tokenizer, 24, names=["Mary", "John", "Tom"])
    is_mary = prompts.labels["io"] == tokenizer.encode(" Mary")[0]
    f = is_mary * torch.arange(1.0, 25)
    gpt2 = SimpleNamespace(tokenizer=tokenizer)
    page = _feature_page.build_page(gpt2, prompts, site, "title", f, direction=None)

    activation, text = page.top_prompts[0]
    top_s = tokenizer.decode(prompts.labels["s"][f.argmax()])
    token = {"q": " to", "k": " Mary", "v": top_s}[site[0]]
    assert activation == f.max() and f"[{token}]" in text
    printed, count = _feature_page.format_page(page), int(is_mary.sum())
    assert parse_table(printed)["IO = Mary"][:2] == ["1.00", f"{count} of {count}"]
    assert "IO = John" not in printed and "no tokens are listed" in printed
    for ax in _feature_page.draw_page(page).axes[1:]:
        assert sum(bar.get_height() for bar in ax.patches) == count


def test_logit_effects_are_the_models_own_for_a_stream_that_holds_only_the_feature(tiny):
    direction, z = torch.randn(8), torch.zeros(32)
    z[16:24] = direction  # head 2
    c_proj, ln_f = tiny.transformer.h[1].attn.c_proj, tiny.transformer.ln_f
    logits = tiny.lm_head(ln_f(c_proj(z) - c_proj.bias) - ln_f.bias)
    expected = logits - logits.mean()
    actual = _feature_page.compute_logit_effects(tiny, 1, 2, direction)
    assert_close(actual / actual.norm(), expected / expected.norm())
