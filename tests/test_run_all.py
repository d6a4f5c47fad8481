"""The stages on planted activations, then the smoke run against an independent computation."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import editing
import hooks
import ioi_data
import run_all
import sae
import supervised
from support import files, tables
from support.validation import resolve_settings

# ---- Planted activations, where the right answers are known. No GPT-2 runs. ----

SITES = ["z7.3@END", "z7.9@END", "z8.6@END"]
SECTIONS = {name: ioi_data.CrossSection(name, SITES) for name in ("io", "pos")}
SETTINGS = run_all.Settings(
    device="cpu", precision="fp32", names=6, train_prompts=3000, selection_prompts=30,
    test_prompts=20, cross_sections=SECTIONS, features=32, steps=3, variants=["vanilla"],
)  # fmt: skip


class Oracle:
    """The SAE that the activations were planted with: a feature for each IO, S and Pos."""

    def __init__(self, strength=1.0):
        self.directions = torch.randn(14, 64, generator=torch.Generator().manual_seed(1))
        self.W_dec, self.sparsity = strength * self.directions, strength

    def encode(self, a):
        return ((a - 7) @ self.directions.pinverse()).round()

    def decode(self, f):
        return f @ self.W_dec + 7


@pytest.fixture(scope="module")
def data(tokenizer):
    names = torch.tensor(ioi_data.word_tokens(tokenizer, ioi_data.NAMES[:6]))
    torch.manual_seed(0)
    coordinates = {
        site: (torch.randn(64), torch.randn(64, 64) / 8 + torch.eye(64)) for site in SITES
    }

    def plant(prompts):
        io, s, pos = (prompts.labels[name][:, None] for name in ("io", "s", "pos"))
        f = torch.cat([io == names, s == names, pos == torch.arange(2)], dim=1)
        return dict.fromkeys(SITES, Oracle().decode(f.float()))

    splits = {}
    templates = ioi_data.TEMPLATES[1:]
    for name, prompts in run_all.draw_prompts(tokenizer, SETTINGS, templates=templates).items():
        a_target = {attribute: plant(prompts.counterfactual(attribute)) for attribute in SECTIONS}
        splits[name] = run_all.Split(prompts, plant(prompts), a_target)
    return run_all.Data(**splits, coordinates=coordinates)


def test_the_three_sets_of_prompts_share_no_sentence(tokenizer):
    few = replace(SETTINGS, names=12, templates=ioi_data.TEMPLATES[:1], train_prompts=40)
    prompts = run_all.draw_prompts(tokenizer, few).values()  # 90 of the 264 that exist
    assert len({sentence for split in prompts for sentence in split.sentences()}) == 90


@pytest.mark.parametrize("regime", ["agnostic", "aware", "blind"])
@pytest.mark.parametrize("attribute", SECTIONS)
def test_the_oracle_is_chosen_and_edits_as_the_supervised_dictionary_does(data, regime, attribute):
    saes = {(site, "oracle"): [Oracle(0.5), Oracle(), Oracle(1.3)] for site in SITES}
    dictionaries = run_all.fit_dictionaries(data)
    trials = run_all.evaluate_saes(saes, data, SECTIONS, [regime])
    choices = run_all.choose_saes(trials)["oracle", regime]
    assert [choice.row for choice in choices.values()] == [1] * 6

    pair = data.get_pair(data.test, SITES[1], attribute)
    by_oracle = run_all.make_sae_method(saes, choices, data, regime)(pair)
    by_labels = run_all.make_supervised_method(dictionaries)(pair)
    assert_close(by_oracle.a, pair.a_target)
    # The dictionary is only near: IO is never S, so the two are not quite independent.
    no_edit = run_all.compute_edit_distance(run_all.skip_edit(pair), pair)
    assert run_all.compute_edit_distance(by_labels, pair) < 0.25 * no_edit
    if attribute == "pos":
        assert run_all.compute_edit_distance(by_labels, pair) < 0.05 * no_edit


def test_choosing_never_looks_at_the_test_prompts(data):
    saes = {(site, "oracle"): [Oracle()] for site in SITES}
    trials = run_all.evaluate_saes(saes, replace(data, test=None), SECTIONS, ["aware"])
    assert len(trials) == 6 and all(trial.measures["l0"] == 3 for trial in trials)


@pytest.mark.parametrize("preset", run_all.PRESETS)
def test_every_preset_trains_and_chooses_at_a_small_size(data, tmp_path, preset):
    small = {"steps": 4, "features": 32, "cross_sections": SECTIONS, "device": "cpu"}
    settings = resolve_settings(replace(run_all.PRESETS[preset], **small))
    saes = run_all.train_saes(data, settings, tmp_path)
    trials = run_all.evaluate_saes(saes, data, SECTIONS, settings.regimes)
    assert len(trials) == 6 * sum(len(sweep) for sweep in settings.sweeps.values())
    chosen = run_all.choose_saes(trials, settings.magnitude_penalty)
    assert set(chosen) == {(v, regime) for v in settings.variants for regime in settings.regimes}
    assert saes[SITES[0], "gated"][0].checkpoints


def test_each_variant_has_its_own_schedule_until_a_setting_says_otherwise():
    def get_schedule(variant, **changes):
        settings = resolve_settings(run_all.Settings(device="cpu", **changes))
        options = run_all.build_sweep(variant, settings).options
        assert options["checkpoints"][-1] == options["steps"]
        return options["steps"], options["learning_rate"], options["betas"]

    assert get_schedule("gated") == (600, 0.03, (0.5, 0.95))
    assert get_schedule("topk") == (1000, 0.02, (0.975, 0.99))
    assert get_schedule("topk", steps=7) == (7, 0.02, (0.975, 0.99))
    assert get_schedule("gated", learning_rate=0.1, betas=[0, 0.5]) == (600, 0.1, (0, 0.5))


def test_only_the_listed_variants_are_resampled_or_keep_checkpoints():
    settings = resolve_settings(run_all.Settings(device="cpu", steps=1000, seed=2, sae_seed=3))
    sweeps = {variant: run_all.build_sweep(variant, settings) for variant in settings.variants}
    resample_at = {variant: sweep.options["resample_at"] for variant, sweep in sweeps.items()}
    assert resample_at == {"vanilla": (0.25, 0.5), "gated": (), "topk": ()}
    assert [variant for variant, sweep in sweeps.items() if sweep.keep_checkpoints] == ["gated"]
    options = sweeps["gated"].options
    assert options["checkpoints"] == [8, 16, 32, 64, 250, 1000]
    assert (options["seed"], options["warmup"], options["centre"]) == (5, 0.05, False)


def test_figure_2_ranks_recovery_by_its_distance_from_1_on_either_side():
    def build_rows(site, effect):
        scores = zip([1, 2, 3, 4], [10, 30, 20, 40], [1.0, 0.9, 1.3, 0.5])
        return [
            dict(site=site, attribute="pos", effect=effect, distance=d, l0=l0, recovered=recovered)
            for d, l0, recovered in scores
        ]

    # |1 - recovered| is 0, 0.1, 0.3, 0.5: the order of the distances. Two L0s are swapped, so
    # their correlation is 1 - 6 * 2 / (4 * 15). The third site has no effect to recover.
    rows = build_rows("a", 1.0) + build_rows("b", -0.06) + build_rows("c", 0.04)
    assert run_all.compute_correlations(rows) == {
        "l0": pytest.approx([0.8, 0.8, 0.8]),
        "recovered": pytest.approx([1, 1]),
    }


@pytest.mark.parametrize(
    ("variant", "penalty", "expected_row"), [("gated", 0, 1), ("gated", 1, 2), ("topk", 0, 0)]
)
def test_the_choice_minimizes_distance_plus_penalty_except_for_topk(variant, penalty, expected_row):
    scores = [(3.0, 0.5), (1.0, 0.9), (1.2, 0.3)]  # distance and magnitude
    trials = [
        run_all.Trial("site", "io", variant, row + 1, row, {}, {"aware": d}, {"aware": m})
        for row, (d, m) in enumerate(scores)
    ]
    assert run_all.choose_saes(trials, penalty)[variant, "aware"]["site", "io"].row == expected_row


def test_the_task_is_scored_on_the_last_template(data, tmp_path):
    prompts = data.test.prompts[data.test.prompts.template == 1][:4]
    io, s = prompts.labels["io"], prompts.labels["s"]

    def run_patches(tokens, ends, patches, logits_of, cache):
        assert tokens.equal(prompts.tokens)
        if logits_of is None:
            return torch.cat([io[:3], s[3:]])[None]
        assert logits_of.tolist() == [[*pair] for pair in zip(io.tolist(), s.tolist())]
        return torch.tensor([[[5.0, 1], [3, 1], [1, 2], [1, 2]]])

    template = data.test.prompts.template
    rows = torch.cat([torch.where(template == 0)[0], torch.where(template == 1)[0][:4]])
    gpt2 = SimpleNamespace(run_patches=run_patches)
    task = run_all.evaluate_task(gpt2, data.test.prompts[rows], tmp_path)
    assert task == {"accuracy": 0.75, "logit_difference": 1.0, "positive": 0.5, "n": 4}


def test_a_basis_gives_the_training_activations_a_mean_length_of_8(data):
    for site, (origin, _) in data.coordinates.items():
        lengths = ((data.train.a[site] - origin) @ data.bases[site]).norm(dim=1)
        assert lengths.mean().item() == pytest.approx(8)


def test_steering_compares_with_the_counterfactual_and_averages_magnitudes(data, tmp_path):
    def predict_first_coordinate(tokens, ends, patches, logits_of, cache):
        clean = data.test.a[SITES[0]]
        return torch.stack([(values or [clean])[0][:, 0] for _, values in patches])

    def edit_all_but_five(pair):
        magnitude = dict(zip(SITES, [0.1, 0.2, 0.9]))[pair.site]
        return run_all.Edit(torch.cat([pair.a[:5], pair.a_target[5:]]), magnitude)

    gpt2 = SimpleNamespace(run_patches=predict_first_coordinate)
    methods = {("no_edit", "any"): run_all.skip_edit, ("partial", "any"): edit_all_but_five}
    outcomes = run_all.steer(gpt2, data, methods, {"pos": SECTIONS["pos"]}, tmp_path)
    unedited, edited = tables.build_edit_rows(outcomes)
    assert (unedited["accuracy"], unedited["magnitude"]) == (0, 0)
    columns = [edited[name] for name in ("accuracy_low", "accuracy", "accuracy_high", "magnitude")]
    assert columns == pytest.approx([0.531, 0.75, 0.888, 0.4], abs=1e-3)  # Wilson's, of 15 in 20


@pytest.mark.parametrize("slope", [1, -1, 0.001])
def test_recovered_is_0_for_the_training_mean_and_1_for_the_activation(data, tmp_path, slope):
    """The logit difference is 3 plus slope * (1 at the activation, 0 at the training mean)."""
    site = SITES[0]
    a, mean = data.test.a[site][:8], data.train.a[site].mean(0)

    def compute_logits(tokens, ends, patches, logits_of, cache):
        offsets = torch.stack([(values or [a])[0] - mean for _, values in patches])
        fractions = (offsets * (a - mean)).sum(-1) / (a - mean).square().sum(-1)
        return torch.stack([3 + slope * fractions, torch.zeros_like(fractions)], dim=-1)

    final, early = Oracle(), Oracle()
    early.decode = lambda f: mean + 0.25 * (final.decode(f) - mean)
    final.checkpoints = {1: early}
    sections = {"pos": ioi_data.CrossSection("pos", [site])}
    settings = replace(SETTINGS, cross_sections=sections, figure2_prompts=8)
    gpt2, saes = SimpleNamespace(run_patches=compute_logits), {(site, "gated"): [final]}
    scores = run_all.score_checkpoints(gpt2, saes, data, settings, tmp_path)
    assert [(score.step, score.l0) for score in scores] == [(1, 3), (3, 3)]
    assert scores[0].effect == pytest.approx(slope, abs=1e-5)
    expected = [0.25, 1] if abs(slope) == 1 else [math.nan, math.nan]
    assert [score.recovered for score in scores] == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_an_sae_of_the_supervised_vectors_has_a_cosine_of_1(data):
    dictionaries, site = run_all.fit_dictionaries(data), SITES[0]
    directions = dictionaries[site].vectors["io"] @ data.bases[site].inverse()
    saes = {(site, "oracle"): [SimpleNamespace(W_dec=3 * directions)]}
    trial = run_all.Trial(site, "io", "oracle", 1, 0, {}, {}, {})
    cosines = run_all.compute_cosines(saes, trial, data, dictionaries)
    assert cosines["cosine"] == pytest.approx(1) and 0 < cosines["chance"] < 0.3


# ---- The smoke run's tables, computed again from the concept files and its saved SAEs ----

SMOKE_SECTIONS = {"nm_out": "io", "si_out": "pos"}
SMOKE_SITES = [site for name in SMOKE_SECTIONS for site in ioi_data.CROSS_SECTIONS[name].sites]


class Reference:
    """The experiment with none of run_all.py, and with plain forward passes for the patches."""

    def __init__(self, out):
        self.out = out
        self.model, tokenizer = hooks.load_gpt2()
        self.prompts, self.a = {}, {}
        for split, n in ("test", 48), ("selection", 48), ("train", 600):
            earlier = list(self.prompts.values())
            self.prompts[split] = ioi_data.sample(
                tokenizer, n, seed=f"0 {split}", avoid=earlier, names=ioi_data.NAMES[:24]
            )
        for split in "selection", "test":
            for attribute in None, "io", "pos":
                original = self.prompts[split]
                prompts = original.counterfactual(attribute) if attribute else original
                values = hooks.capture(self.model, prompts.tokens, prompts.locate(SMOKE_SITES))
                self.a[split, attribute] = dict(zip(SMOKE_SITES, values))

        # The training activations are slow to make, so take the run's, and check a few.
        cached = map(load_file, out.parent.glob("runs/cache/train-*"))
        [self.a["train", None]] = [a for a in cached if len(a[SMOKE_SITES[0]]) == 600]
        last = self.prompts["train"][-4:]
        [captured] = hooks.capture(self.model, last.tokens, last.locate(SMOKE_SITES[:1]))
        assert torch.allclose(captured, self.a["train", None][SMOKE_SITES[0]][-4:], atol=1e-4)

    def select_rows(self, table, **expected):
        rows = tables.read_rows(self.out / f"{table}.csv")
        return [row for row in rows if all(row[key] == expected[key] for key in expected)]

    def load_stack(self, site, variant):
        return sae.load(self.out / f"saes/{variant}_{site}.safetensors")

    def compute_basis(self, site):
        origin, basis = hooks.coordinates(self.model, *ioi_data.parse_site(site)[:3])
        return basis * 8 / ((self.a["train", None][site] - origin) @ basis).norm(dim=1).mean()

    def edit(self, trained, site, attribute, split, regime):
        """The edited activations, the distance left and the magnitude."""
        a_train, prompts = self.a["train", None][site], self.prompts[split]
        a, target = self.a[split, None][site], self.a[split, attribute][site]
        basis = self.compute_basis(site)
        f, f_target = trained.encode(a), trained.encode(target)
        u = trained.decode(torch.eye(64)) - trained.decode(torch.zeros(1, 64))
        if regime == "agnostic":
            exchange = editing.agnostic(a @ basis, target @ basis, f, f_target, u @ basis)
        else:
            labels = self.prompts["train"].labels[attribute]
            stats = editing.interpret(trained.encode(a_train), labels)
            new = prompts.counterfactual(attribute).labels[attribute]
            exchange = editing.aware(f, f_target, stats, prompts.labels[attribute], new)
        edited = editing.apply(a, exchange, u)
        distance = editing.distance(edited @ basis, target @ basis)
        return edited, distance.item(), editing.weight(f, exchange, u @ basis).nanmean().item()

    def compute_logits(self, values, n=48):
        prompts = self.prompts["test"][:n]
        with hooks.patching(self.model, prompts.locate(list(values)), list(values.values())):
            return self.model(prompts.tokens, logits_to_keep=1).logits[:, -1]


@pytest.fixture(scope="module")
def reference(smoke):
    return Reference(smoke / "out")


@pytest.mark.parametrize(("site", "attribute"), [("z9.9@END", "io"), ("z8.6@END", "pos")])
@pytest.mark.parametrize("variant", ["vanilla", "gated", "topk"])
def test_saes_are_measured_on_training_prompts_and_tried_on_selection_prompts(
    reference, site, attribute, variant
):
    rows = reference.select_rows("saes", site=site, variant=variant)
    for row, trained in zip(rows, reference.load_stack(site, variant), strict=True):
        f = trained.encode(reference.a["train", None][site])
        assert row["setting"] == trained.sparsity
        assert row["l0"] == pytest.approx((f > 0).sum().item() / 600, abs=0.005)
        u = trained.W_dec @ reference.compute_basis(site)
        a = reference.a["train", None][site] @ reference.compute_basis(site)
        vectors = supervised.fit(a, reference.prompts["train"].labels).vectors[attribute]
        cosines = torch.cosine_similarity(u[:, None], vectors, dim=-1)
        assert row["cosine"] == pytest.approx(cosines.amax(1).mean().item(), abs=0.001)
        for regime in "agnostic", "aware":
            _, distance, magnitude = reference.edit(trained, site, attribute, "selection", regime)
            assert row[f"distance_{regime}"] == pytest.approx(distance, rel=0.002)
            assert row[f"magnitude_{regime}"] == pytest.approx(magnitude, abs=0.002)


@pytest.mark.parametrize(
    ("section", "variant", "regime"), [("nm_out", "gated", "aware"), ("si_out", "topk", "agnostic")]
)
def test_accuracy_is_that_of_the_chosen_saes_edits(reference, section, variant, regime):
    attribute, truth, edited, magnitudes = SMOKE_SECTIONS[section], {}, {}, []
    for site in ioi_data.CROSS_SECTIONS[section].sites:
        rows = reference.select_rows("saes", site=site, variant=variant)
        trained = reference.load_stack(site, variant)[
            [row[f"chosen_{regime}"] for row in rows].index(1)
        ]
        edited[site], _, magnitude = reference.edit(trained, site, attribute, "test", regime)
        truth[site] = reference.a["test", attribute][site]
        magnitudes.append(magnitude)
    agree = reference.compute_logits(edited).argmax(1) == reference.compute_logits(truth).argmax(1)
    [row] = reference.select_rows("edits", cross_section=section, method=variant, regime=regime)
    assert row["accuracy"] == pytest.approx(agree.float().mean().item(), abs=1e-4)
    assert row["magnitude"] == pytest.approx(sum(magnitudes) / len(magnitudes), abs=0.002)


def test_recovered_runs_from_the_mean_to_the_clean_activation(reference):
    site, labels = "z8.6@END", reference.prompts["test"][:8].labels

    def logit_difference(values):
        logits = reference.compute_logits({site: values}, n=8)
        return (logits[range(8), labels["io"]] - logits[range(8), labels["s"]]).mean().item()

    a, early = (
        reference.a["test", None][site][:8],
        reference.load_stack(site, "gated")[3].checkpoints[6],
    )
    clean, rebuilt = logit_difference(a), logit_difference(early.decode(early.encode(a)))
    ablated = logit_difference(reference.a["train", None][site].mean(0).expand(8, -1))
    [row] = reference.select_rows("checkpoints", site=site, step=6, setting=5.0)
    assert row["l0"] == pytest.approx((early.encode(a) > 0).sum().item() / 8)
    assert row["effect"] == pytest.approx(clean - ablated, abs=0.002)
    assert row["recovered"] == pytest.approx((rebuilt - ablated) / (clean - ablated), abs=0.002)
    assert abs(row["recovered"] - 0.5) > 0.01  # or its mirror image would pass too


@pytest.mark.parametrize("variant", ["gated", "topk"])
def test_even_small_saes_steer(reference, variant):
    for regime in "agnostic", "aware":
        rows = reference.select_rows("edits", method=variant, regime=regime)
        assert sum(row["accuracy"] for row in rows) / len(rows) > 0.55  # no edit gets 0.11


def test_the_smoke_run_writes_everything(smoke):
    out = smoke / "out"
    edits, saes = tables.read_rows(out / "edits.csv"), tables.read_rows(out / "saes.csv")
    columns = (
        "cross_section,attribute,method,regime,accuracy,accuracy_low,accuracy_high,magnitude,n"
    )
    assert list(edits[0]) == columns.split(",") and len(edits) == 2 * 9 and len(saes) == 14 * 9
    assert all(row["accuracy_low"] <= row["accuracy"] <= row["accuracy_high"] for row in edits)
    accuracy = {(row["cross_section"], row["method"]): row["accuracy"] for row in edits}
    assert accuracy["nm_out", "no_edit"] < 0.2 and accuracy["nm_out", "supervised"] > 0.8
    for (_, variant), rows in tables.group_rows(saes, "site", "variant").items():
        best = rows[0] if variant == "topk" else min(rows, key=lambda row: row["distance_aware"])
        assert [row["distance_aware"] for row in rows if row["chosen_aware"]] == [
            best["distance_aware"]
        ]
    assert all((out / f"figure{n}.png").read_bytes().startswith(b"\x89PNG") for n in (1, 2, 3))
    assert "NOT A RESULT" in (out / "report.md").read_text()
    assert min(json.loads((out / "config.json").read_text())["seconds"].values()) > 0
    predictions = files.load_tensors(out / "edit.safetensors")
    agree = predictions["nm_out/supervised/any"] == predictions["nm_out/truth"]
    assert agree.float().mean().item() == pytest.approx(accuracy["nm_out", "supervised"], abs=1e-4)


def test_coordinates_do_not_depend_on_the_thread_count(two_threads, monkeypatch, tmp_path):
    """Otherwise a rerun under another OMP_NUM_THREADS would retrain, and be another run."""
    monkeypatch.setattr(
        hooks, "coordinates", lambda *_: 2 * [torch.tensor(torch.get_num_threads())]
    )
    monkeypatch.setattr(run_all, "record_split", lambda *_, **__: None)
    prompts = dict.fromkeys(["train", "selection", "test"])
    data = run_all.record_data(SimpleNamespace(model=None), prompts, SECTIONS, tmp_path)
    assert {int(basis) for _, basis in data.coordinates.values()} == {1}
