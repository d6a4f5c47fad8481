"""The examples, on the smoke run and on a run that an earlier release wrote."""

import argparse
import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import _baselines
import export_saelens
import pytest
import score_your_own
import torch
from _shared import Study, find_run
from conftest import ROOT, parse_table, python
from fair_comparison import draw_donors, record_das_split
from safetensors.torch import load_file
from torch.testing import assert_close

import hooks
import ioi_data
import run_all
import sae
from support import figures, files, tables
from support.errors import UsageError

SI_OUT = ioi_data.CROSS_SECTIONS["si_out"].sites


@pytest.fixture(scope="module")
def format1(smoke):
    """Written by commit e1816c7: si_out alone, with gated and topK SAEs."""
    return shutil.copytree(ROOT / "tests/format1_run", smoke / "format1")


@pytest.fixture(scope="module")
def old_run(format1, smoke):
    return run_all.Run.open(format1, smoke / "runs/cache")


def parse_first_number(cell):
    return float(cell.split()[0])


# ---- Finding a run ----


@pytest.fixture
def smoke_as_default(smoke, tmp_path, monkeypatch):
    """The smoke run in runs/ of a new working directory, and its preset as the default."""
    monkeypatch.setitem(run_all.PRESETS, "default", run_all.PRESETS["smoke"])
    shutil.copytree(smoke / "out", tmp_path / "runs/complete", copy_function=os.link)
    monkeypatch.chdir(tmp_path)
    return argparse.Namespace(run=None, cache=smoke / "runs/cache")


def test_a_newer_run_with_other_settings_is_passed_over(smoke_as_default, capsys):
    trial = shutil.copytree("runs/complete", Path("runs/trial"), copy_function=shutil.copy)
    config = files.read_json(trial / "config.json")
    config["settings"]["magnitude_penalty"] = 1
    (trial / "config.json").write_text(json.dumps(config))
    assert find_run(smoke_as_default, ["si_out"]).out.name == "complete"
    assert "Using runs/complete" in capsys.readouterr().out
    smoke_as_default.run = trial
    assert find_run(smoke_as_default).out == trial
    assert "differ from the default: magnitude_penalty=1\n" in capsys.readouterr().out


def test_a_run_from_other_code_is_not_taken_for_the_default(smoke_as_default, monkeypatch):
    monkeypatch.setattr(sae.Gated, "encoder_start", 0.5)
    with pytest.raises(UsageError, match="make one: python run_all.py --cross-sections si_out"):
        find_run(smoke_as_default, ["si_out"])


def test_saes_that_the_current_code_encodes_differently_are_rejected(old_run, monkeypatch):
    encode = sae.TopK.encode
    monkeypatch.setattr(sae.TopK, "encode", lambda self, a: 2 * encode(self, a))
    with pytest.raises(UsageError, match="made by other code: its topk SAE"):
        Study.from_run(old_run)


def test_published_results_have_tables_but_no_saes(example, no_model):
    with pytest.raises(SystemExit, match="docs/results/default has no saes/ directory"):
        example("features", "--run", ROOT / "docs/results/default")
    assert "without L0 < 1" in example(
        "figure2_ingredients", "--run", ROOT / "docs/results/default"
    )


def test_an_example_runs_from_any_directory_without_an_installation(tmp_path):
    done = python(ROOT / "examples/steer.py", "--help", cwd=tmp_path, PYTHONPATH="")
    assert done.returncode == 0, done.stderr


def test_a_run_made_on_a_gpu_opens_without_one(example, format1, tmp_path):
    copy = shutil.copytree(format1, tmp_path / "gpu")
    config = json.loads((copy / "config.json").read_text())
    config["settings"] |= {"device": "cuda:99", "precision": "bf16"}
    (copy / "config.json").write_text(json.dumps(config))
    assert "Pos = ABB" in parse_table(example("features", "--site", "z8.6", "--run", copy))


def test_a_study_rejects_a_run_made_with_other_prompts(old_run, monkeypatch):
    monkeypatch.setattr(ioi_data, "NAMES", ioi_data.NAMES[::-1])
    with pytest.raises(UsageError, match="other prompts"):
        Study.from_run(replace(old_run))


# ---- Studies ----


def test_unseen_targets(example):
    all_names, as_few, no_target, _ = parse_table(example("unseen_targets", "--run", "out"))["topk"]
    assert min(parse_first_number(all_names), parse_first_number(as_few)) > parse_first_number(
        no_target
    )


def test_changed_only(example, format1):
    changed, seeds = example("changed_only", "--run", format1).split("three training seeds")
    assert parse_table(changed)["prompts changed"] == ["18"]  # no edit scored 6 of 24
    assert parse_first_number(parse_table(seeds)["gated/aware"][0]) > 0.5


def test_generalisation(example, format1):
    rows = parse_table(example("generalisation", "--run", format1))
    assert parse_first_number(rows["supervised/any"][0]) > parse_first_number(
        rows["no_edit/any"][0]
    )
    assert (format1 / "generalisation.png").exists()


def test_figure2_ingredients(example, format1):
    medians = run_all.compute_correlations(tables.read_rows(format1 / "checkpoints.csv"))
    rows = parse_table(example("figure2_ingredients", "--run", format1))
    assert rows["from step 30"][0].startswith(figures.format_median(medians["l0"]))


# ---- SAEs that go elsewhere, and come from there ----


def test_an_external_sae_scores_what_it_scores_natively(old_run, capsys):
    """Here with its features rescaled, as another library might keep them."""
    stretch, saes = torch.linspace(0.5, 2, 16), old_run.saes()
    native = {site: saes[site, "topk"][0] for site in SI_OUT}
    yours = {
        site: (lambda a, one=one: one.encode(a) * stretch, one.W_dec / stretch[:, None])
        for site, one in native.items()
    }
    outcomes = score_your_own.score(old_run, yours)
    for regime in "agnostic", "aware":
        [external], [own] = outcomes["yours", regime], outcomes["topk", regime]
        assert torch.equal(external.predicted, own.predicted)
        assert external.magnitude == pytest.approx(own.magnitude, abs=1e-4)
    assert capsys.readouterr().out.startswith("| yours     | L0 ")

    del yours["z8.6@END"]
    with pytest.raises(UsageError, match="si_out lacks z8.6@END"):
        score_your_own.score(old_run, yours)


@pytest.mark.parametrize("processed", [False, True])
def test_an_export_folds_in_the_scaling_and_records_its_head(example, smoke, tmp_path, processed):
    file = smoke / "out/saes/vanilla_z7.9@END.safetensors"
    flags = [file, tmp_path, "--setting", 1] + (["--processed-weights"] if processed else [])
    example("export_saelens", *flags)
    trained, w = sae.load(file)[1], load_file(tmp_path / "sae_weights.safetensors")
    a = trained.b_dec + 0.1 * torch.randn(50, 64)
    shift = hooks.coordinates(hooks.load_gpt2()[0], "z", 7, 9)[0] * processed
    f = ((a - shift - w["b_dec"]) @ w["W_enc"] + w["b_enc"]).relu()
    assert_close(f @ w["W_dec"] + w["b_dec"] + shift, trained(a), atol=1e-4, rtol=0)

    metadata = json.loads((tmp_path / "cfg.json").read_text())["metadata"]
    assert (metadata["hook_name"], metadata["hook_head_index"]) == ("blocks.7.attn.hook_z", 9)
    assert score_your_own.find_sites(tmp_path, metadata, ioi_data.SITES) == ["z7.9@END"]
    assert score_your_own.has_processed_weights(metadata) == processed
    with pytest.raises(SystemExit, match="not empty"):
        example("export_saelens", *flags)


@pytest.mark.parametrize("variant", export_saelens.ARCHITECTURES)
def test_saelens_opens_an_export(variant, tmp_path):
    sae_lens = pytest.importorskip("sae_lens")
    a = 3 + 5 * torch.randn(200, 16)
    coordinates = torch.randn(16), torch.eye(16) + 0.1 * torch.randn(16, 16)
    trained = sae.train(a, variant, 1, steps=40, coordinates=coordinates, centre=False)
    export_saelens.export(trained, tmp_path, "z9.9@END")
    actual = sae_lens.SAE.load_from_disk(tmp_path)
    assert_close(actual.encode(a), trained.encode(a), atol=1e-4, rtol=0)
    assert_close(actual(a), trained(a), atol=1e-4, rtol=0)


@pytest.mark.parametrize("processed", [False, True])
def test_our_exports_score_through_saelens_as_they_do_natively(
    example, old_run, tmp_path, processed
):
    pytest.importorskip("sae_lens")
    for i, site in enumerate(SI_OUT):
        export_saelens.export(old_run.saes()[site, "topk"][0], tmp_path / str(i), site, processed)
    printed = example("score_your_own", tmp_path, "--run", old_run.out)
    assert parse_table(printed)["yours"] == parse_table(printed)["topk"] == ["aware", "0.833/0.46"]


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("site", ["z9.9@END", "v8.6@S2", "q9.6@END"])
def test_an_export_attaches_to_transformerlens(tmp_path, site, processed):
    sae_lens, lens = (
        pytest.importorskip("sae_lens"),
        pytest.importorskip("transformer_lens.model_bridge"),
    )
    model, tokenizer = hooks.load_gpt2()
    prompts = ioi_data.sample(tokenizer, 16, templates=ioi_data.TEMPLATES[1:2])
    located = prompts.locate([site])
    [a], coordinates = (
        hooks.capture(model, prompts.tokens, located),
        hooks.coordinates(model, *located[0][:3]),
    )
    trained = sae.train(a, "topk", 3, features=8, steps=10, coordinates=coordinates, centre=False)
    with hooks.patching(model, located, trained(hooks.capture(model, prompts.tokens, located))):
        expected = model(prompts.tokens).logits[:, -1].log_softmax(1)

    export_saelens.export(trained, tmp_path, site, processed)
    hook = export_saelens.head_hook(sae_lens.SAE.load_from_disk(tmp_path), int(located[0][3][0]))
    lens_model = lens.TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    if processed:
        lens_model.enable_compatibility_mode()
    actual = lens_model.run_with_hooks(prompts.tokens, fwd_hooks=[hook])[:, -1].log_softmax(1)
    assert_close(actual, expected, atol=2e-3, rtol=0)
    assert not torch.allclose(
        expected, model(prompts.tokens).logits[:, -1].log_softmax(1), atol=0.02
    )


# ---- The fair comparison ----


def test_fair_comparison(example, format1, monkeypatch):
    monkeypatch.setattr("_das.PROMPT_COUNT", 32)
    example("fair_comparison", "--run", format1)
    rows = list(csv.DictReader((format1 / "fair_comparison.csv").read_text().splitlines()))
    columns = "sees family method accuracy accuracy_low accuracy_high distance_left"
    assert list(rows[0]) == columns.split()
    accuracy = {(row["sees"], row["method"]): float(row["accuracy"]) for row in rows}
    left = {(row["sees"], row["method"]): float(row["distance_left"]) for row in rows}
    assert (accuracy["labels", "no edit"], accuracy["labels", "mean difference"]) == (0.25, 0.75)
    assert (accuracy["counterfactual", "copy it all"], left["counterfactual", "copy it all"]) == (
        1,
        0,
    )
    for method in "mean difference", "interactions", "DAS", "gated, one number":
        assert (
            left["counterfactual", method] < left["donor", method] < left["donor", "no edit"] == 1
        )
    assert left["donor", "mean difference"] < left["donor", "copy it all"]
    assert left["counterfactual", "DAS"] != left["counterfactual", "mean difference"]
    assert left["counterfactual", "gated, one number"] < left["counterfactual", "gated, aware"]
    assert left["labels", "gated, in context"] != left["labels", "gated, blind"]
    assert left["labels", "topk, scale tuned"] < left["labels", "topk, blind"]


def test_das_trains_on_training_prompts_and_their_own_counterfactuals(old_run, tmp_path):
    study = Study.from_run(old_run)
    expected = record_das_split(study, 6)
    recorded = run_all.record_split(
        old_run.gpt2, "", study.data.train.prompts[:6], study.sections, tmp_path
    )
    assert expected.prompts.sentences() == recorded.prompts.sentences()
    for site in SI_OUT:
        assert_close(expected.a[site], recorded.a[site], atol=1e-4, rtol=0)
        assert_close(
            expected.a_target["pos"][site], recorded.a_target["pos"][site], atol=1e-4, rtol=0
        )


def test_an_edit_in_context_adds_the_feature_that_goes_with_the_prompts_other_labels(tokenizer):
    """This SAE has a feature for each pair of Pos and template, twice as strong in BAB."""
    train = ioi_data.sample(tokenizer, 200, names=ioi_data.NAMES[:4])
    labels = train.labels | {"template": train.template}

    def activations(pos):
        return torch.eye(6)[2 * train.template + pos] * (1 + pos[:, None])

    class Identity:
        W_dec = torch.eye(6)
        encode = staticmethod(torch.clone)

    a, old, new = activations(labels["pos"]), labels["pos"], 1 - labels["pos"]
    *_, by_template, mirrored = _baselines.make_context_editors(Identity, a, train, "pos")
    pair = run_all.Pair("", "pos", 1.5 * a, None, labels, old, new, torch.eye(6))
    assert_close(by_template(pair), activations(new))
    assert_close(mirrored(pair), 1.5 * activations(new))


def test_a_donor_has_the_new_value():
    labels, new_values = torch.arange(100) % 7, torch.arange(50) % 5
    donors = draw_donors(labels, new_values)
    assert torch.equal(labels[donors], new_values) and len(donors.unique()) > 20


def test_a_frozen_decoder_stays_at_its_start():
    trained = sae.train(torch.randn(200, 8), "frozen", 1, steps=30, resample_at=[], checkpoints=[1])
    assert_close(trained.W_dec, trained.checkpoints[1].W_dec)
    assert not torch.allclose(trained.inner.W_enc, trained.checkpoints[1].inner.W_enc, atol=0.01)
