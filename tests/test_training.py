import importlib
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import run_all
import sae
from support import cache, files, parallel, training
from support.validation import resolve_settings


@pytest.fixture
def sites():
    rng = torch.Generator().manual_seed(0)
    return {
        name: training.SiteData(torch.randn(40, 64, generator=rng), torch.ones(64), torch.eye(64))
        for name in "abc"
    }


def build_sweep(variant, preset="default", **changes):
    changes = {"device": "cpu", "precision": "fp32", "variants": [variant], **changes}
    return run_all.build_sweep(
        variant, resolve_settings(replace(run_all.PRESETS[preset], **changes))
    )


def compute_key(sites, variant):
    sweep = build_sweep(variant, features=32, resampled=[variant])
    return training.compute_keys(run_all.train_sweep, sites, [sweep])["a", variant]


VARIANT_SOURCE = """
import sae
import penalties

class Custom(sae.Vanilla):
    "A docstring."
    def loss(self, a):
        late_penalty = 7 if len(a) > 100 else 0  # the probe has smaller batches
        return super().loss(a) + (penalties.compute() + late_penalty) * self.encode(a).mean()
"""
HELPER_SOURCE = """
import dataclasses, pathlib, random, sys

@dataclasses.dataclass
class Options:
    weights: list = dataclasses.field(default_factory=lambda: [11])

RNG = random.Random(12)
WORDS = pathlib.Path(__file__).with_name("words.txt").read_text().split()

def get_weight():
    return 13

def compute():
    by_name = getattr(sys.modules[__name__], "get_" + "weight")
    return Options().weights[0] + RNG.random() + len(WORDS) + by_name()
"""


@pytest.fixture
def import_variant(tmp_path, monkeypatch):
    """Write a user's variant and its helpers with one replacement, and import them again."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_import(old="", new=""):
        sources = {"custom.py": VARIANT_SOURCE, "penalties.py": HELPER_SOURCE, "words.txt": "zoo"}
        assert any(old in source for source in sources.values())
        for name, source in sources.items():
            (tmp_path / name).write_text(source.replace(old, new))
            sys.modules.pop(Path(name).stem, None)
        importlib.invalidate_caches()
        importlib.import_module("custom")

    yield write_and_import
    del sys.modules["custom"], sys.modules["penalties"]


@pytest.mark.parametrize(
    ("old", "new", "retrains"),
    [
        ("A docstring.", "Another docstring.", False),
        ("import sae", "# A comment\nimport sae", False),
        ("= 7", "= 8", True),
        ("[11]", "[21]", True),
        ("Random(12)", "Random(22)", True),
        ("return 13", "return 23", True),
        ("zoo", "zoo park", True),
    ],
)
def test_a_key_changes_with_whatever_training_depends_on(import_variant, sites, old, new, retrains):
    import_variant()
    before = compute_key(sites, "custom")
    import_variant(old, new)
    assert (compute_key(sites, "custom") != before) == retrains


def test_code_that_was_edited_after_its_import_has_another_key(import_variant, sites, tmp_path):
    """Otherwise the old code's SAEs would be stored under the new code's key."""
    import_variant()
    (tmp_path / "custom.py").write_text(VARIANT_SOURCE.replace("= 7", "= 8"))
    stale_key = compute_key(sites, "custom")
    import_variant("= 7", "= 8")
    assert compute_key(sites, "custom") != stale_key


def test_a_users_variant_leaves_the_other_keys_alone(import_variant, sites):
    before = compute_key(sites, "topk")
    import_variant()
    assert compute_key(sites, "topk") == before


def test_a_library_upgrade_or_other_data_changes_the_key(sites, monkeypatch):
    keys = {compute_key(sites, "topk")}
    keys.add(compute_key({"a": sites["b"]}, "topk"))
    keys.add(compute_key({"a": sites["a"]._replace(origin=torch.zeros(64))}, "topk"))
    monkeypatch.setattr(cache, "version", lambda package: "99")
    assert len(keys | {compute_key(sites, "topk")}) == 4


@pytest.mark.parametrize("variant", ["vanilla", "gated"])
def test_the_probe_resamples(variant, monkeypatch):
    sweep = build_sweep(variant, resampled=[variant])
    before = cache.hash_values(training.run_probe(run_all.train_sweep, sweep))
    monkeypatch.setattr(sae, "resample", lambda *args: None)
    assert cache.hash_values(training.run_probe(run_all.train_sweep, sweep)) != before


def test_sites_trained_in_one_job_each_get_their_own_saes(sites, tmp_path, monkeypatch):
    sweeps = [build_sweep("vanilla", features=32, steps=3)]
    monkeypatch.setattr(parallel, "get_worker_count", lambda: 1)
    together = training.load_or_train(run_all.train_sweep, sites, sweeps, tmp_path / "together")
    monkeypatch.setattr(training, "get_max_job_size", lambda *_: 1)
    alone = training.load_or_train(run_all.train_sweep, sites, sweeps, tmp_path / "alone")
    for key in alone:
        assert together[key].sparsity.tolist() == [0.5, 1, 2.5, 5]
        assert_close(together[key].state_dict(), alone[key].state_dict())


@pytest.mark.parametrize("corrupt", [lambda b: b[:-9], lambda b: b[:-1] + b"!", lambda b: b""])
def test_only_a_corrupt_file_is_trained_again(sites, tmp_path, corrupt):
    sweeps = [build_sweep("topk", features=32, steps=3)]
    paths = training.load_or_train(run_all.train_sweep, sites, sweeps, tmp_path).paths
    expected, inode = sae.load(paths["a", "topk"]), paths["b", "topk"].stat().st_ino
    files.write_atomic(paths["a", "topk"], corrupt(paths["a", "topk"].read_bytes()))
    saes = training.load_or_train(run_all.train_sweep, sites, sweeps, tmp_path)
    assert_close(saes["a", "topk"].state_dict(), expected.state_dict())
    assert paths["b", "topk"].stat().st_ino == inode


def test_a_file_has_each_checkpoints_curve(sites, tmp_path):
    sweeps = [build_sweep("gated", features=32, steps=10, checkpoints=[0.2, 1.0])]
    saes = training.load_or_train(run_all.train_sweep, sites, sweeps, tmp_path)
    curves, final = load_file(saes.paths["b", "gated"]), saes["b", "gated"][3]
    assert curves["curve_step"].tolist() == [2, 10] and list(final.checkpoints) == [2]
    l0 = [(each.encode(sites["b"].a) > 0).sum() / 40 for each in (final.checkpoints[2], final)]
    assert_close(curves["curve_l0"][:, 3], torch.stack(l0))


@pytest.mark.parametrize(("free_gb", "all_sites_fit"), [(40, True), (2, False)])
def test_a_gpu_trains_all_sites_at_once_if_its_memory_allows(monkeypatch, free_gb, all_sites_fit):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 10**9, None))
    sweep = build_sweep("gated", "paper", cross_sections=["si_out"])._replace(device="cuda")
    assert (training.get_max_job_size(sweep, 20_000) >= 55) == all_sites_fit


@pytest.mark.parametrize(("count", "sizes"), [(0, []), (1, [1]), (5, [3, 2]), (17, [5, 4, 4, 4])])
def test_sites_are_split_evenly_between_two_workers(count, sizes, monkeypatch):
    monkeypatch.setattr(parallel, "get_worker_count", lambda: 2)
    jobs = training.split_sites(list(range(count)), max_size=8, device="cpu")
    assert [len(job) for job in jobs] == sizes and sorted(sum(jobs, [])) == list(range(count))
