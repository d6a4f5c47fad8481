"""The command as people use it, on real GPT-2 and the smoke preset."""

import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SMOKE, python

import ioi_data
import run_all
import sae
from support import files, tables

SMALL = [*SMOKE, "--cross-sections", "si_out", "--variants", "vanilla,TopK"]


@pytest.fixture
def trainings(monkeypatch):
    """The keywords of each call of `sae.train` but the probes. Cache keys are unaffected."""
    calls = []

    def train(a, variant, sparsity, **options):
        if options["names"] != ["probe"]:
            calls.append(options)
        return sae.train(a, variant, sparsity, **options)

    monkeypatch.setattr(run_all, "sae", SimpleNamespace(**vars(sae) | {"train": train}))
    return calls


@pytest.fixture
def main(smoke, monkeypatch):
    """The command, run in this process beside the smoke run, whose activations it shares."""
    monkeypatch.chdir(smoke)
    return lambda *flags: run_all.main([str(flag) for flag in flags])


@pytest.fixture(scope="module")
def small(smoke):
    run_all.main(
        [*SMALL, "--out", f"{smoke}/small", "--cache", make_activation_cache(smoke, "small")]
    )
    return smoke / "small"


def make_activation_cache(smoke, name):
    """A cache with the smoke run's activations and nothing else."""
    for split in "train", "selection", "test":
        for path in smoke.glob(f"runs/cache/{split}-*"):
            files.link_or_copy(path, smoke / f"{name}_cache" / path.name)
    return str(smoke / f"{name}_cache")


def test_a_sites_saes_do_not_depend_on_what_else_was_asked(smoke, small):
    for path in (small / "saes").iterdir():
        expected = sae.load(smoke / "out/saes" / path.name)
        torch.testing.assert_close(
            sae.load(path).state_dict(), expected.state_dict(), atol=0, rtol=0
        )
    assert "Figure 2 is skipped" in (small / "report.md").read_text()


def test_a_users_bug_keeps_its_traceback(main):
    class Buggy(sae.TopK):
        def loss(self, a):
            raise ValueError("my own bug")

    with pytest.raises(ValueError, match="my own bug"):
        main(*SMALL, "--variants", "buggy")


def test_divergence_is_one_line(main):
    with pytest.raises(SystemExit, match="lower the learning rate"):
        main(*SMALL, "--learning-rate", 1e4)


def test_the_training_flags_reach_training(main, smoke, trainings):
    flags = "--steps 8 --learning-rate 0.005 --batch-size 16 --lambda 3,0.35 --k 2 --out flags"
    main(*SMALL, *flags.split())
    rows = tables.read_rows(smoke / "flags/saes.csv")
    assert {(row["variant"], row["setting"]) for row in rows} == {
        ("vanilla", 0.35),
        ("vanilla", 3),
        ("topk", 2),
    }
    used = {(call["steps"], call["learning_rate"], call["batch_size"]) for call in trainings}
    assert used == {(8, 0.005, 16)}


def test_a_killed_run_resumes_to_the_same_result(smoke, small, main, trainings):
    flags = [*SMALL, "--out", "killed", "--cache", make_activation_cache(smoke, "killed")]
    command = [sys.executable, ROOT / "run_all.py", *flags]
    with subprocess.Popen(command, cwd=smoke, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(smoke.glob("killed_cache/vanilla*")):
            time.sleep(0.01)
        process.kill()
    assert not (smoke / "killed/edits.csv").exists()
    saved = sum(len(sae.load(path)) for path in smoke.glob("killed_cache/*@END*"))
    for directory in "killed", "killed_cache":
        (smoke / directory / f".{'0' * 32}.tmp").write_text("a write that was cut short")
    main(*flags)
    assert (smoke / "killed/edits.csv").read_text() == (small / "edits.csv").read_text()
    assert sum(len(call["names"]) for call in trainings) == 20 - saved < 20  # 5 SAEs at 4 sites
    assert not list(smoke.glob("killed*/**/.*"))


COUNTING = """
import os, types, run_all, sae

def train(a, *args, names, **options):
    if names != ["probe"]:
        os.write(1, f"<{os.environ['RANK']}>".encode())
    return sae.train(a, *args, names=names, **options)

run_all.sae = types.SimpleNamespace(**vars(sae) | {"train": train})
run_all.main()
"""


def test_two_ranks_share_the_work_and_give_the_result_of_one(smoke, small):
    (smoke / "counting.py").write_text(COUNTING)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    flags = [*SMALL, "--out", "ranks", "--cache", make_activation_cache(smoke, "ranks")]
    done = python(*torchrun.split(), "counting.py", *flags, cwd=smoke, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("<0>") == done.stdout.count("<1>") == 5  # stacks of two sites
    assert (smoke / "ranks/edits.csv").read_text() == (small / "edits.csv").read_text()


def test_a_run_outlives_its_cache_and_repairs_its_files(smoke, small, main, trainings, tmp_path):
    copy = shutil.copytree(small, tmp_path / "copy")
    (copy / "edits.csv").write_text("saved by a spreadsheet")
    (copy / "figure1.png").unlink()
    main(*SMALL, "--out", copy, "--cache", make_activation_cache(smoke, "outlived"))
    for name in "edits.csv", "config.json", "figure1.png":
        assert (copy / name).read_bytes() == (small / name).read_bytes()
    assert (copy / "edits.backup-1.csv").read_text() == "saved by a spreadsheet"
    assert not trainings


def test_ctrl_c_is_one_line(main, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(run_all, "reproduce", interrupt)
    with pytest.raises(SystemExit, match="Repeat the command to resume"):
        main(*SMALL)


def test_help_imports_no_torch_and_lists_the_names(tmp_path):
    done = python("-X", "importtime", ROOT / "run_all.py", "--help", cwd=tmp_path)
    assert done.returncode == 0 and "torch" not in done.stderr
    names = [*run_all.PRESETS, *ioi_data.CROSS_SECTIONS, "vanilla", "gated", "topk"]
    assert all(name in done.stdout for name in [*names, run_all.Settings.model])


def test_support_never_imports_run_all():
    for path in ROOT.glob("support/*.py"):
        assert not re.search(r"^\s*(lazy )?(import|from) run_all", path.read_text(), re.MULTILINE)
