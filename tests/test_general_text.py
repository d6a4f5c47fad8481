from dataclasses import replace

import general_text
import pytest
import torch
from torch.testing import assert_close

import hooks
import run_all
from support import figures, tables
from support.validation import resolve_settings


@pytest.fixture(scope="module")
def settings():
    smoke = run_all.PRESETS["smoke"]
    return resolve_settings(
        replace(smoke, cross_sections=["nm_out"], device="cpu", precision="fp32")
    )


def test_what_is_recorded_while_generating_is_what_a_plain_pass_gives(settings, monkeypatch):
    monkeypatch.setattr(general_text, "TEXT_LENGTH", 5)
    gpt2 = run_all.GPT2(settings)
    chunk = general_text.generate_chunk(gpt2, ["z9.6@END"], text_count=3, seed=0)
    texts = chunk["tokens"].view(3, 5)
    tokens = torch.cat([torch.full((3, 1), gpt2.tokenizer.bos_token_id), texts], dim=1)
    without_bos = hooks.read_head(gpt2.model, tokens, 9, 6)[:, 1:]
    assert_close(chunk["z9.6@END"].float(), without_bos.flatten(0, 1), atol=5e-3, rtol=1e-3)
    log_probs = gpt2.model(tokens).logits[:, :-1].log_softmax(-1).gather(2, texts[..., None])
    assert len(texts.unique(dim=0)) == 3 and log_probs.mean() > -7  # random tokens get about -13


def test_a_mix_has_its_share_of_ioi_rows():
    mixed = general_text.mix_rows(torch.zeros(200, 1), torch.ones(7, 1), 0.2)
    assert (len(mixed), mixed.sum()) == (200, 40)


def test_saes_edit_names_only_if_they_have_seen_ioi_prompts(settings, smoke, monkeypatch):
    monkeypatch.setattr(general_text, "SWEEP", [("topk", 3, 64)])
    monkeypatch.setattr(general_text, "MIXES", [general_text.Mix(0, 1), general_text.Mix(1, 1)])
    monkeypatch.setattr(general_text, "TEXT_LENGTH", 16)
    scale = general_text.Scale(texts=32, chunks=1, steps=60)
    rows = general_text.Experiment(settings, scale, smoke / "runs/cache").compute_rows()
    saes = tables.group_rows(
        [row for row in rows if row["method"] == "sae"], "ioi_share", "exchanged"
    )
    [general], [ioi] = saes[0, 1], saes[1, 1]
    assert general["accuracy"] < 0.2 and ioi["accuracy"] > 0.5
    assert general["error_general"] < ioi["error_general"]
    assert general["error_ioi"] > ioi["error_ioi"]
    assert figures.render_png(general_text.draw_accuracies(rows)).startswith(b"\x89PNG")
